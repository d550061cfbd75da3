"""Bodies of `/v1/score` and the rerank routes."""

from typing import Annotated, NotRequired, TypedDict

from pydantic import Field

from expost.data.messages import Text
from expost.serving.schemas.base import CompatibleRequest, Messages
from expost.utils.settings import StrictModel

MAX_CANDIDATES = 256


class ScoreRequest(StrictModel):
    """A prompt, and the caller's own completions to score."""

    prompt: str | Messages
    completions: Annotated[list[str | Messages], Field(min_length=1, max_length=MAX_CANDIDATES)]
    model: str | None = None


class TextDocument(StrictModel):
    """A document to rerank, given as an object."""

    text: str


class RerankRequest(CompatibleRequest):
    """Cohere's and Jina's rerank request."""

    query: str | Messages
    documents: Annotated[
        list[str | TextDocument | Messages], Field(min_length=1, max_length=MAX_CANDIDATES)
    ]
    top_n: int | None = Field(default=None, ge=1)
    return_documents: bool | None = None
    model: str | None = None

    def get_texts(self) -> list[Text]:
        """Return the documents as completions."""
        return [
            document.text if isinstance(document, TextDocument) else document
            for document in self.documents
        ]


class CandidateAssessment(TypedDict):
    """One of the caller's candidates, under a policy. `index` is its position in the request."""

    index: int
    scores: dict[str, float]
    eligible: bool
    broken_rule: str | None
    truncated: bool
    out_of_distribution: bool


class ScoreEntry(CandidateAssessment):
    """The scores of one completion, and their aggregate q."""

    q: float


class ScoreResponse(TypedDict):
    """One entry per completion, in the request's order."""

    data: list[ScoreEntry]


class RankedDocument(TypedDict):
    """A document, as `return_documents` returns it."""

    text: Text


class RerankResult(CandidateAssessment):
    """The scores of one document. `relevance_score` is q."""

    relevance_score: float
    document: NotRequired[RankedDocument]


class RerankResponse(TypedDict):
    """The documents by falling q, with ineligible ones last."""

    id: str
    results: list[RerankResult]
