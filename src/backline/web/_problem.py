"""A request that cannot be served."""


class Problem(Exception):
    """Becomes an error page, or a banner on a page that is live."""

    def __init__(self, status: int, title: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        self.title = title
        self.detail = detail
