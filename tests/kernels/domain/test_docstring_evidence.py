import pytest

from kernelhone.evidence import Site, Symbol
from kernelhone.kernels.domain.source import SourceEvidence
from kernelhone.kernels.source.codebase import Codebase


@pytest.mark.parametrize(
    ("docstring", "is_finite"),
    [
        ("Cross entropy of finite fp16 or fp32 logits.", True),
        ("The `logits` must be finite.", True),
        ("Adds a finite bias to the logits.", False),
        ("Each row needs some finite logits.", False),
        ("Takes finite logits, or -inf for a banned token.", False),
        ("Skips non-finite logits.", False),
    ],
)
def test_docstring_rules_out_infinities_only_for_the_tensor_that_it_calls_finite(tmp_path, docstring, is_finite):
    (tmp_path / "ops.py").write_text(f'def loss(logits, bias):\n    """{docstring}"""\n    return logits + bias\n')
    root = Symbol(file="ops.py", name="loss")
    site = Site(root=root, kind="function", kernels=[], parameters=["logits", "bias"], launches=0)
    assert SourceEvidence(Codebase(tmp_path), site).is_said_to_be_finite("logits") == is_finite


@pytest.mark.parametrize(
    ("expression", "is_read"),
    [
        ("sizes[1]", True),
        ("self.limits[0][1]", True),
        ("self._parameters['bias']", True),
        ("self.config.label2id['LABEL_0']", False),
        ("self.config.id2label[0]", False),
    ],
)
def test_item_is_read_only_if_the_site_names_it_or_its_container(tmp_path, expression, is_read):
    (tmp_path / "ops.py").write_text("def shift(self, sizes):\n    return self.bias + min(self.limits[0])\n")
    site = Site(root=Symbol(file="ops.py", name="shift"), kind="function", kernels=[], parameters=[], launches=0)
    assert SourceEvidence(Codebase(tmp_path), site).is_read(expression) == is_read
