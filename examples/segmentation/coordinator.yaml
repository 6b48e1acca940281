coordinator:
  task:
    function: segmentation_task:create_task
  aggregation:
    num_rounds: 8
  local_training:
    epochs: 1
    batch_size: 8
    learning_rate: 0.01
