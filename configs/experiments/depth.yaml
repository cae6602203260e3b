# Cross networks without an MLP, with and without gating. A seed gives both the same initialization.
# lit-ctr compare --config configs/experiments/depth.yaml --data.train TASK/train.csv --data.val TASK/valid.csv --data.test TASK/test.csv
models:
  plain 1: {class_path: DCNv2, init_args: {structure: cross, cross_layers: 1, embedding_dim: 8, zero_bias: true}}
  gated 1: {class_path: GDCN, init_args: {structure: cross, cross_layers: 1, embedding_dim: 8, zero_bias: true}}
  plain 4: {class_path: DCNv2, init_args: {structure: cross, cross_layers: 4, embedding_dim: 8, zero_bias: true}}
  gated 4: {class_path: GDCN, init_args: {structure: cross, cross_layers: 4, embedding_dim: 8, zero_bias: true}}
  plain 8: {class_path: DCNv2, init_args: {structure: cross, cross_layers: 8, embedding_dim: 8, zero_bias: true}}
  gated 8: {class_path: GDCN, init_args: {structure: cross, cross_layers: 8, embedding_dim: 8, zero_bias: true}}
  plain 16: {class_path: DCNv2, init_args: {structure: cross, cross_layers: 16, embedding_dim: 8, zero_bias: true}}
  gated 16: {class_path: GDCN, init_args: {structure: cross, cross_layers: 16, embedding_dim: 8, zero_bias: true}}
baseline: plain 1
seeds: 3
data: {label: click}
output: runs/depth
