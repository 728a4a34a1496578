import families


def test_the_docs_hold_the_table():
    page = families.DOCS.read_text()
    assert page == families.with_table(page), "run: python tests/families.py"
