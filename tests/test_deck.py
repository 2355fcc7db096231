from html.parser import HTMLParser

from tests.harness import operator
from tests.harness.flyte import Attempt


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html[html.index('<div class="elastic">') :].partition("</table></div>")[0])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += f"{data}|"


def test_a_failed_job_has_one_page_with_its_story_and_the_users_text_as_text(elastic, tmp_path):
    body = """
        Deck("mine", "so far")
        if rank == 0:
            raise ValueError("<script>alert(1)</script>")
        signal.pause()
        """
    attempt = Attempt(tmp_path, elastic(body, "None", task="enable_deck=True", nnodes=2, max_restarts=1))
    assert operator.run(attempt, environment={"PET_RDZV_CONF": "join_timeout=123"}).result.error
    html = (attempt.prefix / "deck.html").read_text()
    page = Page(html)
    assert "script" not in page.tags and "svg" in page.tags and "so far" in html
    for part in (
        "Failed after 2 round(s)",
        "<script>alert(1)</script>",
        "Time lost",
        "job-worker-1|",
        "join_timeout|123|",
    ):
        assert part in page.text
