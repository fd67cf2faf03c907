# Four small networks on scikit-learn's digits. study.py runs the whole study; to only train it:
#     treadle train examples/study/study.yaml
run:
  path: runs/study
  save_every: 2 epochs
  monitor: valid_accuracy
seed: 0
model:
  class_path: digits.make_model
  init_args:
    dropout: 0.1
data: digits.load_data
trainer:
  loss: torch.nn.functional.cross_entropy
  metrics: [accuracy]
  compile: false
  callbacks:
    - class_path: treadle.Standardize
    - class_path: digits.Preemption
fit:
  epochs: 8
  batch_size: 128
  schedule:
    class_path: treadle.Cosine
    init_args: {warmup: 0.1}
  progress: false
sweep:
  trainer.lr: [1e-3, 1e-2]
  model.width: [16, 64]
