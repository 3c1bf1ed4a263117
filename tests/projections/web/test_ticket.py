from projections.web.server import ticket_for
from tests.projections.web.serving import in_a_thread


def test_the_link_that_a_browser_is_given_works_once(path):
    with in_a_thread(path) as viewer:
        link = viewer.at("/runs", user="kim", token=ticket_for(viewer.token))
        first, second = viewer.ask(link), viewer.ask(link)
        assert (first.status, second.status) == (303, 403)
        assert first.headers["location"] == viewer.at("/runs").replace("?", "?user=kim&")
        assert viewer.token not in link
