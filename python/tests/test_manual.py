"""Runs the manual's blocks of commands and code, as docs/contributing.md describes."""

import os
import re
import sys
from pathlib import Path

import pytest
from jobs import BIN, PACKAGE, run

MarkdownIt = pytest.importorskip("markdown_it").MarkdownIt

ROOT = PACKAGE.parent
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SCRIPTS = ROOT / "testing/launcher-tests/scripts"
HARDWARE = re.compile(r"(#|//) needs (a GPU|a cluster|an RDMA network)\b")
FILE = re.compile(r"(?:#|//) ([\w.-]+\.\w+)\n")

# What the pages take the reader to have.
PROGRAMS = {
    "solver": f'#!/bin/sh\nexec "{BIN}/tutti" bench allreduce -b 1k -e 1k --iters 3\n',
    "train.py": """import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
assert total == dist.get_world_size() and "tutti_ccl" in __import__("sys").modules
dist.destroy_process_group()
""",
}


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page):
    return [(token.info, token.content) for token in parse(page) if token.type == "fence"]


def is_elsewhere(line):
    """Whether it needs hardware, or is run word for word by a script of CI's."""
    command = line.split("#")[0].strip()
    scripts = "".join((ROOT / ".ci" / name).read_text() for name in ("run", "install"))
    return HARDWARE.search(line) or command and re.search(rf"(^|\s){re.escape(command)}(\)|$)", scripts, re.MULTILINE)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if blocks(page)])
def test_every_block_runs(name, tmp_path):
    launchers = os.environ.get("TUTTI_TEST_LAUNCHERS")
    if not launchers or Path(launchers, "torch").resolve() != Path(sys.prefix).resolve():
        pytest.skip("runs under the current PyTorch, with TUTTI_TEST_LAUNCHERS set to what .ci/launchers prints")
    for program, text in PROGRAMS.items():
        (tmp_path / program).write_text(text)
        (tmp_path / program).chmod(0o755)
    for folder in "target", "crates", "python":
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (tmp_path / "bin/python").chmod(0o755)
    (tmp_path / "bin/mpirun").symlink_to(Path(launchers, "openmpi/bin/mpirun"))
    for program in "mpicc", "mpiexec", "hydra_pmi_proxy":
        (tmp_path / "bin" / program).symlink_to(Path(launchers, "mpich/bin", program))

    def shell(commands):
        # Launchers listen on every interface, so each block gets a network that leads nowhere.
        (tmp_path / "block").write_text(f'cargo() {{ (cd "{ROOT}" && command cargo "$@"); }}\n{commands}')
        namespaces = ["--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
        run(
            *["unshare", *namespaces, SCRIPTS / "bed", f'cd "{tmp_path}" && bash -exo pipefail block'],
            PATH=f"{tmp_path}/bin:{BIN}:{SCRIPTS}:{os.environ['PATH']}",
            PKG_CONFIG_PATH=f"{sys.prefix}/lib/pkgconfig",
            **{f"XDG_{kind}_HOME": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA", "STATE")},
            **{f"OMPI_ALLOW_RUN_AS_ROOT{suffix}": "1" for suffix in ("", "_CONFIRM")},
            PRTE_MCA_rmaps_default_mapping_policy=":oversubscribe",
            TUTTI_TABLE="",
            TUTTI_OFI_LIBRARY=os.environ.get("TUTTI_TEST_LIBFABRICS", "").split(":")[0],
        )

    page = PAGES[name]
    commands = "".join(text for language, text in blocks(page) if language == "sh")
    for _, text in blocks(page):
        if file := FILE.match(text):
            assert file[1] in commands, f"no command uses {file[1]}"
            (tmp_path / file[1]).write_text(text)
    for language, text in blocks(page):
        if language == "text" or HARDWARE.match(text) or FILE.match(text):
            continue
        if language == "sh":
            shell("\n".join(line for line in text.replace("\\\n", "").splitlines() if not is_elsewhere(line)))
        elif language == "python":
            (tmp_path / "block.py").write_text(text)
            shell("tutti run -n 3 python block.py")
        else:
            assert language == "rust", f"nothing runs this block:\n{text}"


def test_cargo_tests_the_pages_that_have_rust():
    library = (ROOT / "crates/ccl/src/lib.rs").read_text()
    for page in PAGES.values():
        rust = [(language, text) for language, text in blocks(page) if language.startswith("rust")]
        assert not rust or f'/{page.relative_to(ROOT)}")]' in library, page
        assert all(language == "rust" or HARDWARE.match(text) for language, text in rust), page


def test_every_link_leads_somewhere():
    def anchors(page):
        tokens = parse(page)
        headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken, linked = [], set()
    for page in PAGES.values():
        children = [child for token in parse(page) for child in token.children or []]
        for link in filter(None, (child.attrs.get("href") or child.attrs.get("src") for child in children)):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            linked.add(target)
            if "://" not in link and not (target.exists() and (not anchor or anchor in anchors(target))):
                broken.append(f"{page.name}: {link}")
    assert broken == []
    assert set(PAGES.values()) - linked <= {PAGES["README"]}
