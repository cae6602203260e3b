import urllib.error
import urllib.request
from pathlib import Path

import pytest
from huggingface_hub import HfApi, constants


def test_client_endpoint_is_the_loopback_hub(hub):
    assert hub.url == constants.ENDPOINT
    assert urllib.request.getproxies()["https"] == hub.url


def test_proxy_requests_are_rejected(hub):
    request = urllib.request.Request(f"{hub.url}/api/models/me/model")
    request.selector = request.full_url  # An absolute URL makes it a proxy request.
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(request)


def test_dataset_and_model_repositories_have_separate_namespaces(hub):
    api = HfApi()
    api.create_repo("me/clicks", repo_type="dataset")
    api.upload_file(
        path_or_fileobj=b"rows", path_in_repo="data/a.parquet", repo_id="me/clicks", repo_type="dataset"
    )
    assert Path(api.hf_hub_download("me/clicks", "data/a.parquet", repo_type="dataset")).read_text() == "rows"
    assert not api.repo_exists("me/clicks")
