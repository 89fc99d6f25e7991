"""The manual's flags exist, and its worked edits work."""

import re

import transformers

import edits
from launch import ROOT, run
from nanogrpo.config import DEFAULTS


def snippet(containing):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/editing.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block


def test_every_flag_in_the_docs_and_in_messages_exists():
    ours = {f"--{prefix}{name.replace('_', '-')}" for name in DEFAULTS for prefix in ("", "no-")}
    others = {
        "--no-deps",
        "--always",
        "--dirty",
        "--abbrev",
        "--exclude",
        "--target",
        "--python-version",
        "--triton",
        "--help",
        "--adapter",
        "--nproc",
        "--nnodes",
        "--max-restarts",
        "--standalone",
        "--shutdown-timeout",
        "--dist",
        "--lora-modules",
    }
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("nanogrpo/**/*.py")]:
        if path.name not in ("benchmarks.md",):  # these name other programs' flags
            text = path.read_text().partition("## Coming from")[0]
            assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z](?![a-z-]*-\{)", text)) <= ours | others, path


def test_the_loss_in_the_manual_is_the_one_that_is_tested():
    assert snippet("def cispo") == edits.source("cispo")


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if heading else [""]
            assert heading in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (
                page,
                heading,
            )


def test_every_file_that_the_docs_name_exists():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name in re.findall(r"\b(?:nanogrpo|tests|testbed|bench|examples)/[\w/]+\.\w+", page.read_text()):
            assert (ROOT / name).exists(), (page, name)


def test_the_edit_for_a_new_family_ends_with_a_command_that_checks_it(tmp_path):
    transformers.AutoConfig.for_model("olmo2").save_pretrained(tmp_path)
    script = f"""if True:
        from nanogrpo import families
        from nanogrpo.policy import pretrained
        from nanogrpo.errors import UserError
        from nanogrpo.runtime.compare import compare

        try:
            compare({str(tmp_path)!r})
        except UserError as error:
            print(error)
        exec({snippet("FAMILIES")!r}, vars(families))
        pretrained.FAMILIES = families.FAMILIES
        compare({str(tmp_path)!r})
    """
    output = run("-c", script)
    assert "add it to FAMILIES" in output and "olmo2 agrees with transformers" in output
