"""Make the README's GIF: the app's example with seed 0, without CGI on the left and with it on the right."""

from pathlib import Path

import cycleworld_core as cw
from cycleworld_core.playground.session import Rival, Session

if __name__ == "__main__":
    world = cw.load_world("balls", size=(224, 224))
    session = Session.begin(world, cw.Timeline.every(6, world.card.examples[:2]), seed=0, rival=Rival(eta=0))
    while not session.finished:
        session.advance(cw.Guidance())
    session.export(Path(__file__).resolve().parents[1] / "docs" / "balls.gif")
