# The leaderboard's recipes for frappe_x1. docs/leaderboard.md describes them and this file's format.
data:
  label: click
  categorical: [user, item, daytime, weekday, isweekend, homework, cost, weather, country, city]
trainer: {precision: 32-true}
recipes:
  common:
    model:
      embedding_dim: 16
      embedding_init: 0.1
      lr: 0.007
      muon_lr_factor: 4
      averaging: 1
      id_dropout: 0
      min_gain: 2.0e-4
    data: {click_stats: false, min_count: 1}
    trainer: {max_epochs: 40}
    models:
      LR: {model: {embedding_dim: 0, embedding_l2: 1.0e-5}}
      FM: {model: {embedding_l2: 5.0e-5}}
      DNN: {}
      WideDeep: {}
      DeepFM: {}
      DCNv2: {}
      GDCN: {}
      xDeepFM: {}
      AutoInt: {}
      MaskNet: {}
      FinalMLP: {}
      FCN: {}
      SATrans: &with_scenario {data: {scenario: daytime}}
      SharedBottom: *with_scenario
      MMoE: *with_scenario
      PLE: *with_scenario
      STAR: *with_scenario
      PEPNet: *with_scenario
      DIN: {}
      DIEN: {}
      BST: {}
      HSTU: {}
  default:
    models:
      GDCN: {}
  paper:
    models:
      GDCN: {config: paper/gdcn-frappe.yaml}
      # The paper's one epoch would have 25 steps here. Seven have as many as one epoch of mltag_x1.
      SATrans:
        config: paper/satrans-aliccp.yaml
        data: {scenario: daytime}
        trainer: {max_epochs: 7}
  paper_l2:
    models:
      GDCN: {config: paper/gdcn-frappe.yaml, model: {embedding_l2: 0.05}}
