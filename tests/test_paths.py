import pytest

from treadle.paths import as_path, bare_urls


@pytest.mark.parametrize(
    ("url", "bare"),
    [
        ("s3://key:a/b+c@bucket/run", "s3://bucket/run"),
        ("s3://key:12/ab@bucket/run", "s3://bucket/run"),
        ("sftp://me:p@ss@host:22/run", "sftp://host:22/run"),
        ("https://token@host/run?sig=abc", "https://host/run"),
        ("https://host:8080/a@b", None),
        ("abfs://container@account.dfs.core.windows.net/run", None),
        ("s3://bucket/12:30/me@home", None),
    ],
)
def test_only_credentials_are_taken_from_a_url(url, bare):
    assert bare_urls(url) == (bare or url)


@pytest.mark.parametrize("path", ["C:/runs", "C://runs", "runs/12:30/a", "lr:0.1", "/data/s3:/a"])
def test_a_colon_does_not_make_a_path_a_url(path):
    assert as_path(path).name in path
