# The leaderboard's recipes for amazon_electronics_x1. docs/leaderboard.md describes them and this file's format.
data:
  label: click
  shared: {item_history: item_id, cate_history: cate_id}
trainer: {precision: 32-true, max_epochs: 2}
recipes:
  contrastive: &contrastive
    model: {pooling: contrastive, muon_lr_factor: 4, id_dropout: 0}
    data: {click_stats: false, min_count: 1, ignore: [user_id]}
    models:
      DIN: {}
      BST: {}
      HSTU: {trainer: {max_epochs: 1}}
      DIEN: {}
  more_epochs:
    <<: *contrastive
    trainer: {max_epochs: 4}
    models:
      BST: {}
