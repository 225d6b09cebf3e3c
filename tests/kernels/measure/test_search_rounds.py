"""A search that follows another on the same code repeats none of its work, and loses none to a full compiler."""

from kernelhone.kernels.rewrites.change import Tunable
from kernelhone.kernels.tuning.search import Search


class Blocks(Tunable):
    def __init__(self):
        super().__init__(None)
        self.search_space = {name: [16, 32, 64, 128, 256] for name in ("BM", "BN", "BK")}
        self.seeds, self.current = [], dict.fromkeys(self.search_space, 64)

    def edit(self, config, guard):
        return {}


def test_second_search_times_and_checks_nothing_again():
    rewrite, work = Blocks(), []

    def evaluate(variants):
        work.extend(variants)
        for variant in variants:
            variant.times_us = {"call": (100, 100)}

    def passes(variant):
        work.append(variant)
        return variant.config["BK"] <= 64

    tried = {}
    Search(evaluate, lambda: False, tried=tried, passes=passes).run([rewrite])
    assert len(work) > 16
    work.clear()
    carried = {rewrite: [variant.carried_over(rewrite, {}) for variant in tried[rewrite]]}
    Search(evaluate, lambda: False, tried=carried, passes=passes).run([rewrite])
    assert work == []


def test_variant_whose_turn_to_compile_never_came_is_tried_again():
    rewrite, batches = Blocks(), []

    def evaluate(variants):
        batches.append(variants)
        for variant in variants:
            is_best = variant.config == rewrite.current | {"BK": 128}
            variant.was_put_off = is_best and len(batches) == 1
            variant.times_us = {} if variant.was_put_off else {"call": (100, 50 if is_best else 100)}

    assert Search(evaluate, lambda: False).run([rewrite])[0].speedup == 2
