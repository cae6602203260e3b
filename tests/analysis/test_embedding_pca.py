import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from lit_ctr.analysis.embedding_pca import EmbeddingMoments, PCAProjection, select_embedding_dim

given_random_tables = given(
    seed=st.integers(0, 10**6), row_count=st.integers(2, 200), ratio=st.floats(0.3, 0.99)
)


def make_table(seed, row_count, dim=16):
    rng = np.random.default_rng(seed)
    scales = rng.uniform(0.3, 1) ** np.arange(dim)
    return torch.tensor(rng.normal(size=(row_count, dim)) * scales @ rng.normal(size=(dim, dim)))


@pytest.mark.slow
@settings(max_examples=150, deadline=None)
@given_random_tables
def test_selected_dim_matches_scikit_learn_pca(seed, row_count, ratio):
    embeddings = make_table(seed, row_count)
    expected = PCA(ratio, svd_solver="full").fit(embeddings.numpy()).n_components_
    assert select_embedding_dim(EmbeddingMoments.from_embeddings(embeddings), ratio) == expected


@settings(max_examples=30, deadline=None)
@given_random_tables
def test_dim_is_invariant_to_shift_scale_and_rotation_and_monotonic_in_ratio(seed, row_count, ratio):
    embeddings = make_table(seed, row_count)
    dim = select_embedding_dim(EmbeddingMoments.from_embeddings(embeddings), ratio)
    rotation = torch.linalg.qr(make_table(seed + 1, 16)).Q
    assert (
        select_embedding_dim(EmbeddingMoments.from_embeddings(1e-4 * embeddings @ rotation + 3), ratio) == dim
    )
    assert (
        dim
        <= select_embedding_dim(EmbeddingMoments.from_embeddings(embeddings), (1 + ratio) / 2)
        <= min(16, row_count - 1)
    )


def test_constant_table_gets_dim_one_and_ratio_one_keeps_the_full_dim():
    for constant in (torch.randn(1, 8), torch.zeros(5, 8), torch.full((7, 8), 0.1)):
        assert select_embedding_dim(EmbeddingMoments.from_embeddings(constant), 0.95) == 1
        assert select_embedding_dim(EmbeddingMoments.from_embeddings(constant), 1.0) == 8


def test_chunked_covariance_matches_torch_cov(monkeypatch):
    monkeypatch.setattr("lit_ctr.analysis.embedding_pca._CHUNK_SIZE", 7)
    embeddings = make_table(0, 50)
    torch.testing.assert_close(
        EmbeddingMoments.from_embeddings(embeddings).covariance, torch.cov(embeddings.T, correction=0)
    )


@pytest.mark.parametrize("dim", [1, 5, 15])
def test_projection_matches_pca_reconstruction(dim):
    embeddings = make_table(0, 100) + 2
    down, up, offset, retained_indices = PCAProjection.from_moments(
        EmbeddingMoments.from_embeddings(embeddings), dim
    )
    pca = PCA(dim).fit(embeddings.numpy())
    reconstructed = embeddings.float() @ down @ up + offset
    np.testing.assert_allclose(
        reconstructed, pca.inverse_transform(pca.transform(embeddings.numpy())), atol=1e-4
    )
    torch.testing.assert_close(up[:, retained_indices], torch.eye(dim))
