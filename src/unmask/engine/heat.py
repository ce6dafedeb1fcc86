"""The heat before a race. Two tracks would each pay for a row's whole way, so they first meet on a few rows."""

import torch
from torch import Tensor

from unmask.engine.jobs import Job, Prospect
from unmask.engine.paces import LEAST_SCALE, Track

ROWS = 6
SHARE, SHORTEST, LONGEST = 0.055, 60, 150  # of the queries, for each track; and the queries of a row
CLEAR_WIN = 0.73  # of the favourite's distances, since that one has had no time to learn its spectrum


class Heat:
    def __init__(self, favourite: Prospect, rival: Prospect, tracks: tuple[Track, Track]) -> None:
        self.favourite, self.rival = favourite, rival
        self.tracks = tracks
        self.first: Job | None = None

    def next_job(self, rows: Tensor, left: float) -> Job | None:
        """The favourite's run, and then the rival's on the rows that it left. There is none if queries are few."""
        if self.first is None:
            length = int(min(LONGEST, SHARE * left / ROWS))
            drawn = self.favourite.arm.goal.shard.shuffled(rows, "heat")[:ROWS]
            self.first = Job(self.favourite, drawn, 0, length, is_floor=True)
            return self.first if length >= SHORTEST else None
        standing = self.first.rows[torch.isin(self.first.rows, rows)]
        if self.tracks[1].spent.any() or self.rival.has_failed or not len(standing):
            return None
        return Job(self.rival, standing, 0, self.first.length, is_floor=True)

    def winner(self) -> Prospect:
        met = self.tracks[1].spent > 0
        of_favourite, of_rival = ((track.first[met] + LEAST_SCALE).sum() for track in self.tracks)
        return self.rival if of_rival < CLEAR_WIN * of_favourite else self.favourite
