# The leaderboard's recipes for mltag_x1. docs/leaderboard.md describes them and this file's format.
data:
  label: click
  categorical: [user_id, item_id, tag_id]
trainer: {precision: 32-true}
recipes:
  common: &common
    model:
      embedding_dim: 16
      lr: 0.007
      embedding_lr: 0.005
      embedding_l2: 4.0e-5
      muon_lr_factor: 4
      averaging: 1
      id_dropout: 0
      min_gain: 2.0e-4
    data: {click_stats: false}
    trainer: {max_epochs: 6}
    models:
      LR: {model: {embedding_dim: 0, embedding_lr: 0.03, embedding_l2: 1.5e-6}}
      FM: {model: {embedding_lr: 0.01, embedding_l2: 1.5e-5}}
      DNN: &with_dropout {model: {dropout: 0.1}}
      WideDeep: *with_dropout
      DeepFM: *with_dropout
      DCNv2: *with_dropout
      GDCN: *with_dropout
      xDeepFM: *with_dropout
      AutoInt: *with_dropout
      MaskNet: *with_dropout
      FinalMLP: *with_dropout
      FCN: *with_dropout
      SATrans: *with_dropout
      SharedBottom: *with_dropout
      MMoE: *with_dropout
      PLE: *with_dropout
      STAR: *with_dropout
      PEPNet: *with_dropout
      DIN: *with_dropout
      DIEN: *with_dropout
      BST: *with_dropout
      HSTU: *with_dropout
  more_epochs: &more_epochs
    <<: *common
    trainer: {max_epochs: 40}
    models:
      DNN: *with_dropout
      WideDeep: *with_dropout
      MaskNet: *with_dropout
  bars_layers:
    <<: *more_epochs
    models:
      WideDeep: {model: {dropout: 0.1, hidden_units: [400, 400, 400]}}
      MaskNet: {model: {dropout: 0.1, embedding_norm: false}}
  bars:
    model:
      embedding_dim: 10
      embedding_init: 1.0e-4
      optimizer: dense
      lr: 0.001
      embedding_lr: 0.001
      embedding_l2: 0.01
      lr_patience: 1
      averaging: 0
      id_dropout: 0
    data: {click_stats: false, min_count: 1, batch_size: 4096}
    trainer: {max_epochs: 40}
    models:
      WideDeep: &with_bars_mlp {model: {hidden_units: [400, 400, 400], dropout: 0.1, batch_norm: true}}
      AutoInt: *with_bars_mlp
      MaskNet:
        model:
          hidden_units: [400, 400, 400]
          mask_units: 120
          dropout: 0.5
          embedding_norm: false
          embedding_l2: 0.005
      FinalMLP:
        model: {hidden_units: [400], second_units: [800], heads: 10, dropout: 0.3, batch_norm: true}
  default:
    models:
      GDCN: {}
  paper:
    models:
      GDCN: {config: paper/gdcn-ml-tag.yaml}
      SATrans: {config: paper/satrans-aliccp.yaml}
  paper_l2:
    models:
      GDCN: {config: paper/gdcn-ml-tag.yaml, model: {embedding_l2: 0.01, lr_patience: 1, patience: 2}}
