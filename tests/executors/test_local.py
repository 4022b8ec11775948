import hashlib
from pathlib import Path

import pytest

from agentflow.code_utils import create_virtual_env
from agentflow.coding import CodeBlock, LocalCommandLineCodeExecutor
from agentflow.coding.func_with_reqs import Alias, FunctionWithRequirements, ImportFromModule, with_requirements


def run(*blocks, **options):
    code_blocks = [CodeBlock(language=language, code=code) for language, code in blocks]
    return LocalCommandLineCodeExecutor(**options).execute_code_blocks(code_blocks)


def test_blocks_run_until_one_fails(tmp_path):
    result = run(("PY", "print(1)"), ("shell", "echo 2; echo e >&2; exit 3"), ("sh", "echo 4"))
    assert (result.exit_code, result.output) == (3, "1\ne\n2\n")
    assert result.code_file == f"{tmp_path}/tmp_code_{hashlib.md5(b'print(1)').hexdigest()}.py"
    assert run(("rust", "x")).output == "\nunknown language rust"


def test_a_timeout():
    result = run(("sh", "sleep 60"), timeout=1)
    assert (result.exit_code, result.output) == (124, "\nTimeout")


def test_some_languages_are_only_saved(tmp_path):
    result = run(("html", "<!-- filename: i.html -->"), ("sh", "# s.sh\nexit 1"), execution_policies={"sh": False})
    assert (result.exit_code, result.output) == (0, f"Code saved to {tmp_path}/i.html\nCode saved to {tmp_path}/s.sh\n")


def test_destructive_commands_are_refused():
    Path("kept").touch()
    with pytest.raises(ValueError, match="rm -rf"):
        run(("sh", "rm -rf kept"))
    assert Path("kept").exists()


def test_a_virtual_environment(tmp_path):
    code = "import sys; print(sys.prefix)"
    environment = create_virtual_env("env", with_pip=False, symlinks=True)
    result = run(("python", code), ("sh", f"python -c '{code}'"), virtual_env_context=environment)
    assert result.output == f"{tmp_path}/env\n" * 2


def test_code_can_import_the_programs_functions():
    @with_requirements(
        global_imports=["os", Alias("json", "j"), ImportFromModule("math", [Alias("floor", "down")])],
    )
    def rounded(x: float) -> str:
        """Round down."""
        return j.dumps([down(x)])  # noqa: F821

    functions = [rounded, FunctionWithRequirements.from_str("def twice(x):\n    return 2 * x")]
    assert run(("python", "from functions import *; print(rounded(twice(1.3)))"), functions=functions).output == "[2]\n"
    assert LocalCommandLineCodeExecutor(functions=functions).format_functions_for_prompt("$functions") == (
        'def rounded(x: float) -> str:\n    """Round down."""\n    ...\n\ndef twice(x):\n    ...'
    )


def test_functions_that_do_not_load_are_an_error():
    with pytest.raises(ValueError, match="absent_module"):
        run(("sh", "true"), functions=[FunctionWithRequirements.from_str("def f(): ...", [], ["absent_module"])])
