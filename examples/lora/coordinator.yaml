coordinator:
  task:
    function: lora_task:create_task
  aggregation:
    num_rounds: 4
  local_training:
    epochs: 1
    optimizer: Adam
    learning_rate: 0.001
