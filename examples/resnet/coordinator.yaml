coordinator:
  task:
    function: resnet_task:create_task
  aggregation:
    num_rounds: 5
  local_training:
    epochs: 1
    batch_size: 16
    learning_rate: 0.002
