"""What `optim` imports."""

import subprocess
import sys

import grimp


def test_no_module_of_optim_or_compat_imports_itself_in_a_circle():
    graph = grimp.build_graph("stepfuse", exclude_type_checking_imports=True, cache_dir=None)
    modules = graph.find_descendants("stepfuse.optim") | graph.find_descendants("stepfuse.compat")
    circles = [
        (module, imported)
        for module in modules
        for imported in graph.find_modules_directly_imported_by(module)
        if graph.chain_exists(imported, module)
    ]
    assert circles == []


def test_importing_the_optimizers_does_not_import_dynamo():
    code = "import sys, stepfuse.optim, stepfuse.compat; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
