"""Computes a row's sum of exponentials or of squares in its first loop, so that no second loop reads it again."""

import ast
import functools
import itertools

from kernelhone.errors import require
from kernelhone.kernels.analysis.facts import Loop
from kernelhone.kernels.launch.patch_builder import PatchBuilder
from kernelhone.kernels.launch.site_view import LaunchInstance, SiteView
from kernelhone.kernels.rewrites.body_rewrite import BodyRewrite
from kernelhone.kernels.rewrites.change import Config, Findings, Reasoning, viable
from kernelhone.kernels.source.ast_builders import assigned, changed, expression, operand, replaced, statements, walk
from kernelhone.kernels.source.module import calls, last_name, loads, stores
from kernelhone.kernels.transforms.forward_substitution import final_values, inlined, is_followed, with_names
from kernelhone.kernels.transforms.fp32_accumulation import starts_in_fp32
from kernelhone.kernels.transforms.online_reductions import Centred

NAME = "one-pass"


class OnePass(BodyRewrite):
    """The first loop keeps its own statements, so the centre keeps its bits."""

    name, suffix, purpose, keeps_bits = NAME, "one_pass", "with two of its loops as one", False

    def __init__(self, site_view: SiteView, instance: LaunchInstance, first: Loop, second: Loop) -> None:
        super().__init__(site_view, instance)
        self._first, self._second, body = first, second, self.body
        require(first.node in body and second.node in body, "a loop is inside a branch or another loop")
        since = body[body.index(first.node) : body.index(second.node)]
        bounds = [[bound.formula for bound in (loop.start, loop.stop, loop.step)] for loop in (first, second)]
        require(bounds[0] == bounds[1], "the loops have different ranges")
        require(self.flow.iterations(first) != 1, "the loops have a single iteration")
        require(not stores(first.node.target) & assigned(first.node.body), "the first loop changes its index")
        require(not stores(first.node.target) & loads(second.node) - stores(second.node.target), "an index is reused")
        self._add = self._only_sum()
        index = {ast.unparse(second.node.target): expression(ast.unparse(first.node.target))}
        values, value = final_values(second.node.body[:-1], index), self._add.value
        self._element_sum = (
            self.flow.operands(value) if isinstance(value, ast.Call) and last_name(value) == "sum" else None
        )
        self._tile = self._element_sum.args[0] if self._element_sum else value
        require(is_followed(term := inlined(self._tile, values)), "the second loop does more than assign")
        require(self.flow[self._tile].shape, "the second loop takes one element at a time")
        self._term = Centred.read(term, self.language)
        # Otherwise an infinite value would leave the centre finite, and the sum would be NaN where it was infinite.
        require(self._term.exp or first.totals, "the first loop takes no mean")
        self._require_the_same_values(assigned(since) - stores(first.node.target))
        self._require_unchanged_memory(since)
        self.vary_warps()

    @property
    def key(self) -> str:
        return f"`{ast.unparse(self._add.target)}`: {super().key}"

    def _only_sum(self) -> ast.AugAssign:
        loop = self._second
        adds = [add for listed in loop.totals.values() for add in listed]
        require(
            loop.only_adds and not loop.inductions and adds == loop.node.body[-1:],
            "the second loop does more than one sum",
        )
        require(
            all(isinstance(statement, ast.Assign) for statement in loop.node.body[:-1]),
            "the second loop does more than one sum",
        )
        before = self.body[: self.body.index(loop.node)]
        require(starts_in_fp32(before, ast.unparse(adds[0].target)), "the sum is not known to be in fp32")
        return adds[0]

    def _require_the_same_values(self, changing: set[str]) -> None:
        """Requires that the first loop already loads all that `x` needs, and that the centre is loop-invariant."""
        early, centre = ast.Tuple([self._term.x, *self._term.masks]), self._term.centre
        require(not loads(early) & changing, "the summed values are not known in the first loop")
        require(not loads(centre) & stores(self._first.node.target) and not calls(centre, "load"), "the centre varies")
        require(loads(centre) & changing, "the centre is known before the first loop")
        block = self._first.node.body
        loaded = {
            ast.dump(inlined(call, final_values(block[:position], {})))
            for position, statement in enumerate(block)
            if isinstance(statement, ast.Assign | ast.AugAssign)
            for call in calls(statement, "load")
        }
        needed = set(map(ast.dump, calls(early, "load")))
        require(needed and needed <= loaded, "the loops load different values")

    def _require_unchanged_memory(self, since: list[ast.stmt]) -> None:
        """Requires that no store between the loads can change the row.

        A store of a tile could reach it through another argument, but a store of one statistic for the row could not.
        """
        flow, between = self.flow, {*walk([*since, self._second.node])}
        bases = {access.base for access in flow.inside(self._second)}
        for store in (access for access in flow.accesses if access.writes and access.call in between):
            is_apart = store.base and store.base not in bases and not flow.loops_around(store)
            require(
                is_apart and store.address.shape != flow[self._tile].shape,
                "a store between the loops may change the row",
            )
        is_narrow = all(bases) and all(self.launch.tensors[base].item_bytes <= 4 for base in bases)
        require(is_narrow and "float64" not in ast.dump(flow.kernel.body), "the kernel may compute in fp64")
        self.conditions += [f"{operand(self.host_argument(base))}.element_size() <= 4" for base in sorted(bases)]

    def rewritten(self, config: Config, patch: PatchBuilder) -> list[ast.stmt]:
        language, term, kept = self.language, self._term, self._term.statistic
        names = {role: patch.name(f"lane_{role}") for role in {"x": "", **kept.starts, **kept.steps, **kept.ends}}
        words = names | {"tl": language, "exp": term.exp, "centre": operand(term.centre)}
        shape = ", ".join(self.flow[self._tile].shape)
        before = [
            f"{names[name]} = {language}full([{shape}], {value}, {language}float32)"
            for name, value in kept.starts.items()
        ]
        after = [f"{names[name]} = {code.format(**words)}" for name, code in kept.ends.items()]
        total = expression(kept.total.format(**words))
        total = replaced(self._element_sum, {self._tile: total}) if self._element_sum else total
        after.append(f"{ast.unparse(self._add.target)} += {ast.unparse(total)}")
        first = changed(self._first.node, body=self._first.node.body + self._steps(words, patch))
        loops = {
            self._first.node: [*statements("\n".join(before)), first],
            self._second.node: statements("\n".join(after)),
        }
        return replaced(self.body, loops)

    def _steps(self, words: dict[str, str], patch: PatchBuilder) -> list[ast.stmt]:
        language, term, held = self.language, self._term, final_values(self._first.node.body, {})
        x, *masks = (with_names(node, held) for node in (term.x, *term.masks))
        lines = [f"{words['x']} = {operand(x)}.to({language}float32)"]
        mask = " & ".join(dict.fromkeys(map(operand, masks)))
        if mask and not mask.isidentifier():
            lines.append(f"{(named := patch.name('lane_mask'))} = {mask}")
            mask = named
        for name, step in term.statistic.steps.items():
            code, is_masked = step.format(**words), mask and name in term.statistic.starts
            lines.append(
                f"{words[name]} = " + (f"{language}where({mask}, {code}, {words[name]})" if is_masked else code)
            )
        return statements("\n".join(lines))

    def title(self, config: Config) -> str:
        return f"sum the {'exponentials' if self._term.exp else 'squares'} in the first loop{self.warps_title(config)}"

    def reasoning(self, config: Config) -> Reasoning:
        return Reasoning(
            bad_relation=f"A second loop reads the row again: its terms wait for `{ast.unparse(self._term.centre)}`.",
            preconditions=["Both loops load the same values, and nothing writes them in between"],
            changed_relation="Algorithm: each tile element sums about its own centre, which is corrected at the end.",
            predicted_evidence=[self.expects("requested_bytes", "<")],
            new_cost=f"{len(self._term.statistic.starts)} tiles of registers, and more arithmetic, in a second kernel.",
            falsifier=self.expects("requested_bytes", ">="),
        )


def find(site_view: SiteView) -> Findings:
    pairs = [
        (instance, *loops)
        for instance in site_view.instances
        for loops in itertools.combinations(instance.as_compiled[0].loops, 2)
    ]
    return viable(*(functools.partial(OnePass, site_view, *pair) for pair in pairs))
