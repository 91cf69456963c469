"""A tuned body is used only if it matches the original."""

import boxwright as bw
from boxwright.passes import sparse_branches
from tests.support import reference
from tests.support.models import SyntheticModel
from tests.support.passes import force_sparse_branches


def test_incorrect_rewrite_is_discarded(tmp_path, monkeypatch):
    force_sparse_branches(monkeypatch, tmp_path / "cache")
    replay_branch = sparse_branches._replay_branch
    monkeypatch.setattr(sparse_branches, "_replay_branch", lambda *args: replay_branch(*args) * 2)
    model = SyntheticModel("v26", "columns")
    image = model.create_bgr_image()
    reference.assert_same_detections(
        bw.load(model.save(tmp_path))(image), model.compute_expected(image)
    )
