from scripts import make_stub


def test_the_stub_matches_the_extension():
    assert make_stub.STUB.read_text(encoding="utf-8") == make_stub.stub_text(), "run `make stub`"


def test_every_binding_names_its_arguments():
    assert "arg0" not in (stub := make_stub.stub_text()) and "arg:" not in stub
