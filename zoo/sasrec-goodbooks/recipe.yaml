description: SASRec on goodbooks-10k, which recommends books by title
dataset: goodbooks-10k
data: GoodbooksDataModule
data_options:
  history_length: 50
  negative_count: 256
model: SASRec
model_options:
  dropout: 0.1
  min_gain: 0.001
trainer_options:
  max_epochs: 5
  limit_val_batches: 0.2
seed: 0
license: cc-by-sa-4.0
credit: >-
  Trained on goodbooks-10k, published by Zygmunt Zajac under CC BY-SA 4.0
  (https://github.com/zygmuntz/goodbooks-10k), using its ratings of 4 and 5. These weights, titles and authors
  are adapted from it and shared under the same license.
