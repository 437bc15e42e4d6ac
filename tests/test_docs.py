"""Runs the Python in the README and the manual, and follows their links.

A page's blocks run in order, after a prelude that supplies the names which the page leaves to the
reader. Addresses in them are replaced with those of new servers on loopback.
"""

import ast
import asyncio
import contextlib
import pathlib
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import gradpool as gp
from support import isolated_ray
from support.processes import gradpool

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

PRELUDES = {
    "api": """
        model = gradients = {"w": np.ones(2, "f")}
        address = served(gp.ParameterServer(optimizer=gp.optim.SGD()))
    """,
    "elastic": """
        import os, unittest.mock
        variables = {"GRADPOOL_SERVER": served(gp.ParameterServer())}
        stack.enter_context(unittest.mock.patch.dict(os.environ, variables))
    """,
    "federated": """
        model, silo_id, data = {"w": np.zeros(2, "f")}, 0, range(5)
        train = lambda *arguments: None
    """,
    "frameworks": """
        import os, unittest.mock
        alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        stack.enter_context(unittest.mock.patch.dict(os.environ, alone, JAX_PLATFORMS="cpu"))
        import accelerate, lightning, torch, transformers
        from lightning.pytorch.plugins.environments import LightningEnvironment
        stack.callback(accelerate.state.AcceleratorState._reset_state, True)
        class Module(lightning.LightningModule):
            def forward(self, x):
                return {"loss": self.layer(x).square().mean()}
            def training_step(self, batch):
                return self(**batch)
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        module, data = Module(), [{"x": torch.ones(4)}] * 8
        module.layer, loader = torch.nn.Linear(4, 1), torch.utils.data.DataLoader(data)
        arguments = transformers.TrainingArguments("out", use_cpu=True, report_to="none")
        settings = {"max_steps": 6, "logger": False, "plugins": [LightningEnvironment()]}
    """,
    "machines": f"""
        import pathlib, subprocess
        blocks = pathlib.Path({str(PAGES["machines"])!r}).read_text().split("```")
        [command] = [block[2:] for block in blocks if block.startswith("sh") and "openssl" in block]
        subprocess.run(command, shell=True, check=True, capture_output=True, timeout=60)
    """,
}
RAY_PRELUDE = """
import numpy as np, ray, gradpool as gp
from support import isolated_ray
isolated_ray.init(num_cpus=2)

@ray.remote(num_cpus=0)
def train(addresses, token, worker_id):
    with gp.ParameterServerClient(addresses, worker_id, token=token) as client:
        client.initialize_parameters([np.zeros(9)])
        assert (client.push_pull([np.ones(9)])["0"] < 0).all()
"""


def blocks(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name)])
def test_a_pages_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:

        def served(server):
            return stack.enter_context(gp.serve(server)).address

        names = {"np": np, "gp": gp, "stack": stack, "served": served} if name in PRELUDES else {}
        exec(textwrap.dedent(PRELUDES.get(name, "")), names)
        for block in blocks(name):
            if "gradpool.ray" in block or "gradpool.flower" in block:
                continue  # see below, and tests/flower
            source = re.sub(r'"[\w.]+:5000"', lambda _: repr(served(gp.ParameterServer())), block)
            code = compile(source, str(PAGES[name]), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if (coroutine := eval(code, names)) is not None:
                asyncio.run(coroutine)


@pytest.mark.slow
@pytest.mark.timeout(300)  # Ray starts many processes, slowly on a busy machine
def test_the_ray_code_runs(tmp_path):
    (block,) = [block for name in PAGES for block in blocks(name) if "gradpool.ray" in block]
    script = tmp_path / "driver.py"
    script.write_text(RAY_PRELUDE + block.replace("/shared/run", str(tmp_path / "run")))
    with isolated_ray.sandbox() as box:
        subprocess.run(box.command(sys.executable, script), env=box.env, check=True, timeout=280)
    assert len(list((tmp_path / "run").glob("*.safetensors"))) == 4


@pytest.mark.parametrize(
    ("name", "marker"), [("pytorch", "# train.py"), ("frameworks", "init_process_group")]
)
def test_a_pages_script_prints_what_the_page_says(name, marker, tmp_path):
    [script] = [block for block in blocks(name) if marker in block]
    (tmp_path / "script.py").write_text(script)
    ranks, printed = 2, "tensor([[1., 1., 1., 1.]])"
    result = gradpool("run", "-n", ranks, tmp_path / "script.py")
    output = result.stdout.replace("1.0000", "1.")  # torch's form for all but exact ones
    assert (result.returncode, output.count(printed)) == (0, ranks), result


@pytest.mark.parametrize("name", PAGES)
def test_a_pages_links_lead_somewhere(name):
    page = PAGES[name]
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES["README"].read_text()
    assert [name for name in PAGES if f"(docs/{name}.md)" not in readme] == ["README"]


def test_the_index_has_every_public_name():
    import gradpool.torch

    index = PAGES["api"].read_text()
    names = [*gp.__all__, *gp.optim.__all__, *gradpool.torch.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}`", index)] == []
