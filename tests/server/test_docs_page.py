"""The API's page at /docs, in a real browser."""

from playwright.sync_api import expect

from tests.server.browsing import tab, visit

__all__ = ["tab", "visit"]


def test_it_shows_the_routes_with_files_from_the_server_alone(server, visit):
    expect(visit(server, "docs").get_by_text("List Jobs")).to_be_visible()
