# Selects DNN with its default hyperparameters, which `--print_config` lists.
# lit-ctr fit --config configs/dnn.yaml --data.train train.csv --data.label click --output runs/dnn
model:
  class_path: lit_ctr.DNN
