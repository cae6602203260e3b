description: GDCN on KuaiRand-Pure as a feed, with time, side tables and three labels
dataset: KuaiRand-Pure
data: KuaiRandFeedDataModule
model: GDCN
seed: 0
license: cc-by-sa-4.0
credit: >-
  Trained on KuaiRand-Pure, published by Kuaishou under CC BY-SA 4.0 (Gao et al., KuaiRand, CIKM 2022),
  using the standard log of 25 April to 8 May 2022 and its user and video features.
  These weights, vocabularies, statistics and side tables are adapted from it and shared under the same licence.
