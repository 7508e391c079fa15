"""The workflow around a job: the jobs that dependencies and children link it to, at any remove."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db.models import Count, OuterRef, QuerySet, Subquery

from django_moul.models import Dependency, Job, Step

MAX_DISTANCE = 12  # In links from the job.
MAX_JOBS = 2_000  # Once so many have been found, the search goes no further.
MAX_LINKS_AT_ONCE = 900  # At each distance, in each direction.
MAX_LISTED_CHILDREN = 200  # A wait that has more is a `Crowd`.
MAX_CROWDS = 4
MAX_COUNTED_CHILDREN = 20_000  # In all crowds together. Each is a row to read at every refresh.


class Link(NamedTuple):
    """`later` comes after `earlier`, or is its child."""

    earlier: str
    later: str
    is_child: bool


@dataclass
class Crowd:
    """The children of one wait, which are counted by the database and not read."""

    parent: str
    step: str
    total: int
    states: Counter[str] = field(default_factory=Counter)  # Of those that were counted.


@dataclass
class Graph:
    ids: set[str]
    links: set[Link] = field(default_factory=set)
    crowds: list[Crowd] = field(default_factory=list)
    is_whole: bool = True


def around(job_id: str) -> Graph:
    graph = Graph({job_id})
    newest = [job_id]
    for _ in range(MAX_DISTANCE):
        if not newest or len(graph.ids) > MAX_JOBS:
            break
        _add_links(graph, newest)
        linked = {end for link in graph.links for end in (link.earlier, link.later)}
        newest = sorted(linked - graph.ids)
        graph.ids |= linked
    if newest:
        graph.is_whole = False

    left = MAX_COUNTED_CHILDREN
    for crowd in graph.crowds:
        _count(crowd, left)
        left -= crowd.states.total()
    return graph


def dead_children(parents: list[str]) -> QuerySet[Dependency]:
    """The links from these jobs to their discarded children."""
    links = Dependency.objects.filter(job_id__in=parents, outcome__in=("discarded", "closed"))
    return links.alias(state=_state_of_child()).filter(step__isnull=False, state="discarded")


def count_dead_children(parents: list[str]) -> Counter[str]:
    counts = (
        dead_children(parents).values_list("job_id").annotate(Count("upstream_id", distinct=True))
    )
    return Counter(dict(counts))


def _add_links(graph: Graph, ids: list[str]) -> None:
    upstream = Dependency.objects.filter(job_id__in=ids)
    wide = Step.objects.filter(job_id__in=ids, children__gt=MAX_LISTED_CHILDREN).order_by("-id")
    left = MAX_CROWDS - len(graph.crowds)
    waits = list(wide.values_list("job_id", "name", "children")[: left + 1])
    for parent, step, total in waits[:left]:
        graph.crowds.append(Crowd(parent, step, total or 0))
        upstream = upstream.exclude(job_id=parent, step=step)
    if len(waits) > left:
        graph.is_whole = False

    for dependencies in upstream, Dependency.objects.filter(upstream_id__in=ids):
        rows = dependencies.values_list("upstream_id", "job_id", "step")[: MAX_LINKS_AT_ONCE + 1]
        if len(rows) > MAX_LINKS_AT_ONCE:
            graph.is_whole = False
        for upstream_id, job_id, its_step in list(rows)[:MAX_LINKS_AT_ONCE]:
            if its_step is None:
                graph.links.add(Link(upstream_id, job_id, is_child=False))
            else:
                # A child is stored as upstream of its parent, but is read as coming from it.
                graph.links.add(Link(job_id, upstream_id, is_child=True))


def _count(crowd: Crowd, most: int) -> None:
    children = Dependency.objects.filter(job_id=crowd.parent, step=crowd.step, place__lt=most)
    groups = children.annotate(state=_state_of_child()).values_list("state").order_by()
    for state, count in groups.annotate(Count("id")):
        crowd.states[state or "deleted"] = count


def _state_of_child() -> Subquery:
    return Subquery(Job.objects.filter(pk=OuterRef("upstream_id")).values("state"))
