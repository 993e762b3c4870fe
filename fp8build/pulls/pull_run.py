"""Tests someone else's pull request, in a scratch prefix on top of the site's."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8build.build import committed, hooks
from fp8build.host import easybuild
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix import exclusions
from fp8build.matrix.cells import Node, targets_of
from fp8build.matrix.load import load_matrix, load_nodes, parse
from fp8build.matrix.schema import PackageTable
from fp8build.patches.catalog import load_catalog
from fp8build.pulls.github import GitHubClient, PullRequest, PullRequestId
from fp8build.recipes import layout
from fp8build.results import BuildResult, CellId, CellResult, Results
from fp8build.run import pipeline
from fp8build.run.plan import Plan
from fp8build.run.rundir import RunDir
from fp8build.testing.easyconfig import TEST_SECONDS, EasyconfigSpec
from fp8build.util import progress
from fp8build.util.errors import BadInput, Error, Unavailable
from fp8build.util.files import atomic_path, read_text, remove_tree

_PATCH = re.compile(r".*\.patch(\.\w+)?")


@dataclass(frozen=True)
class PullRequestRun:
    """The site's settings for testing pull requests."""

    client: GitHubClient
    prefix: Prefix
    site_matrix: Path | None  # its nodes take the place of the pull request's
    pr_matrix: str = "matrix.toml"
    pytorch: Sequence[str] = ()
    nodes: Sequence[str] = ()
    packages: Sequence[str] = ()
    offline: bool = False
    eb_arguments: Sequence[str] = ()
    site: str | None = None

    def check_out(self, target: PullRequestId, pull: PullRequest, run_dir: RunDir) -> Path:
        scratch = run_dir.scratch / pull.head.sha[:12]
        if not (checkout := scratch / "checkout").exists():
            title = f"Fetching {target} at {pull.head.sha[:12]}"
            with progress.step(title), atomic_path(checkout) as partial:
                partial.mkdir()
                self.client.check_out(target, pull, partial)
        return checkout

    def run(
        self,
        target: PullRequestId,
        pull: PullRequest,
        run_dir: RunDir,
        *,
        rerun: bool = False,
        bench: bool = False,
    ) -> Results:
        """Test the pull request. An error in it gives a result that can be posted."""
        if self.site_matrix:
            self._nodes()  # raise now: an error there is the site's, not the pull request's
        checkout = self.check_out(target, pull, run_dir)
        prefix = self.prefix.scratch(checkout.with_name("prefix"))
        changed = self.client.changed_files(target)
        tools = HostTools(prefix, offline=self.offline)
        plan = Plan("run", tools, eb_arguments=self.eb_arguments, site=self.site, bench=bench)
        plan.pull, plan.commit = str(target), pull.head.sha
        try:
            self._fill(plan, checkout, changed)
            pipeline.check(plan)
        except Error as error:
            plan.matrix, plan.cells, plan.easyconfigs = None, (), []
            plan.settled = [_settled("pull-request", error, checkout)]
        results = pipeline.execute(plan, run_dir, rerun=rerun)
        if results.verdict == "passed":
            with contextlib.suppress(OSError):  # a follower may be removing it too
                remove_tree(checkout.parent)
        return results

    def _fill(self, plan: Plan, checkout: Path, changed: Sequence[str]) -> None:
        prefix = plan.tools.prefix
        present = [checkout / name for name in changed if (checkout / name).is_file()]
        recipes = _recipes(checkout, present, changed)
        path = checkout / self.pr_matrix
        listed = {item.patch.path for item in load_catalog(path.parent)}
        # Files that only the easyconfigs use. Any other change may matter to the matrix.
        patches = (file for file in present if _is_used_by(file.name, recipes))
        others = {checkout / name for name in changed} - ({*recipes, *patches} - listed)
        if path.is_file() and (not recipes or others):
            plan.matrix = matrix = load_matrix(path, site=self.site_matrix)
            offered = {name for table in self._site_packages() for name in table.secrets}
            targets = targets_of(matrix.cells)
            asked = (name for t in targets for name in t.package.environment(t.entry).from_caller)
            if taken := [name for name in asked if name not in offered]:
                raise Unavailable(f"It asks for {taken[0]}, which is not among the site's secrets.")
            try:
                plan.cells = matrix.select(self.pytorch, self.nodes, self.packages)
            except BadInput as error:  # the site's selection must not fail the pull request
                raise Unavailable(str(error)) from None
            stale = set(committed.check(matrix, prefix)) & {checkout / name for name in changed}
            if stale:  # the run would build other recipes than those that the pull request shows
                names = ", ".join(sorted(file.name for file in stale))
                outdated = Error(f"Not as the matrix makes them: {names}")
                plan.settled = [_settled("recipes", outdated, checkout)]
        elif not recipes:
            message = f"It has no {self.pr_matrix}, and changes no recipe or recipe's patch."
            raise Unavailable(message)
        roots = list(dict.fromkeys(_robot_root(recipe, checkout) for recipe in recipes))
        script = self._hooks(plan, checkout.with_name("hooks")) if recipes else None
        for node in self._nodes() if recipes else ():
            site = node.prefix_in(self.prefix)
            for recipe in recipes:
                spec = EasyconfigSpec(
                    result=CellResult(id=CellId(recipe.stem, node.name), ended=False),
                    recipe=recipe,
                    prefix=site.scratch(prefix.root / "nodes" / node.name),
                    robot=roots,
                    capability=str(node.capability) if node.capability else None,
                    eb_arguments=[f"--hooks={script}", *self.eb_arguments],
                    timeout=self._test_seconds(),
                    offline=self.offline,
                )
                plan.easyconfigs.append((spec, node))

    def _hooks(self, plan: Plan, folder: Path) -> Path:
        """Write hooks with the site's own and the exclusions, but with no added patches."""
        nodes = self._nodes()
        own = parse(self.site_matrix).exclusions if self.site_matrix else []
        excluded = exclusions.of_pytorch(own, nodes)
        plan.exclusions = [
            exclusions.as_result(rule, "hooks")
            for rule in excluded
            if not rule.capability or any(node.capability in rule.capability for node in nodes)
        ]
        site_hooks = easybuild.site_config().get("hooks") if easybuild.is_configured() else None
        return hooks.write(folder, [], Path(site_hooks) if site_hooks else None, excluded)

    def _site_packages(self) -> list[PackageTable]:
        return parse(self.site_matrix).packages if self.site_matrix else []

    def _test_seconds(self) -> float:
        given = (p.timeout for p in self._site_packages() if "timeout" in p.model_fields_set)
        return max(given, default=TEST_SECONDS)

    def _nodes(self) -> list[Node]:
        nodes = load_nodes(self.site_matrix) if self.site_matrix else [Node("local")]
        for name in set(self.nodes) - {node.name for node in nodes}:
            raise BadInput(f"There is no node {name}.\nName the site's matrix with --matrix.")
        return [node for node in nodes if node.name in self.nodes or not self.nodes]


def _recipes(checkout: Path, present: Sequence[Path], changed: Sequence[str]) -> list[Path]:
    """Return the handwritten easyconfigs that it changes, or whose patches it changes."""
    found = {path for path in present if path.suffix == ".eb"}
    if patches := [os.path.basename(name) for name in changed if _PATCH.fullmatch(name)]:
        for path in filter(Path.is_file, checkout.rglob("*.eb")):
            found.update([path] if any(_is_used_by(name, [path]) for name in patches) else [])
    current = (path for path in found if "__archive__" not in path.parts)
    recipes = sorted(path for path in current if not layout.is_generated(path))
    for path in recipes:
        if sum(other.name == path.name for other in recipes) > 1:
            raise BadInput(f"Two of its recipes are called {path.name}.")
    return recipes


def _is_used_by(patch: str, recipes: Sequence[Path]) -> bool:
    """Return whether an easyconfig lists the patch, even as %(name)s-%(version)s_fix.patch."""
    for recipe in recipes if _PATCH.fullmatch(patch) else ():
        text, (start, _, rest) = read_text(recipe), patch.partition("_")
        if patch in text or (recipe.name.startswith(start) and f")s_{rest}" in text):
            return True
    return False


def _robot_root(recipe: Path, checkout: Path) -> Path:
    """Return the folder above p/PyTorch/, in upstream's layout."""
    in_layout = len(recipe.parent.parent.name) == 1 and checkout in recipe.parent.parent.parents
    return recipe.parents[2] if in_layout else recipe.parent


def _settled(id: str, error: Error, checkout: Path) -> CellResult:
    text = str(error).replace(f"{checkout}/", "")
    progress.say(text, "red")
    build = BuildResult(status="not-run" if isinstance(error, Unavailable) else "failed")
    build.error = text
    return CellResult(id=CellId(id), build=build)
