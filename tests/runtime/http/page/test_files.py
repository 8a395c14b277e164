import re


def test_every_file_that_the_page_names_is_its_own_and_is_served_under_the_policy(raw):
    waiting, seen = ["/"], set()
    while waiting:
        response = raw.get(path := waiting.pop())
        assert response.status_code == 200, path
        assert "default-src 'none'" in (policy := response.headers["content-security-policy"])
        assert not re.search(r"unsafe|\*|http|data:", policy)
        assert raw.get(path, headers={"if-none-match": response.headers["etag"]}).status_code == 304
        seen.add(path)
        named = re.findall(r'(?:src=|href=|from )"([^"]+)"', response.text)
        waiting += {"/" + name.replace("./", "static/") for name in named} - seen
    assert "/static/chat.js" in seen


def test_nothing_else_is_served_from_beside_it(raw):
    for path in ("/static/", "/static/index.html", "/static/page.py", "/static/%2e%2e/page.py"):
        assert raw.get(path).status_code == 404
