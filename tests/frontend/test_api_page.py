import re
from pathlib import Path

import onnx

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


def test_the_code_of_the_api_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(block, names)
    assert "Conv bias+pool+relu" in capsys.readouterr().out
    assert names["step"].recordings == 1
    onnx.checker.check_model(tmp_path / "model.onnx")
