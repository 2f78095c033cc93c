"""Marks to plant in photos. Each draws itself on a transparent square of SIDE pixels."""

import math
from collections.abc import Callable

from PIL import Image, ImageDraw, ImageFont

SIDE = 54
Mark = Callable[[ImageDraw.ImageDraw], None]


def stamped(picture: Image.Image, mark: Mark, left: int, top: int) -> list[int]:
    """Draws on the picture, and returns the box of what was drawn."""
    layer = Image.new("RGBA", (SIDE, SIDE))
    mark(ImageDraw.Draw(layer))
    picture.paste(layer, (left, top), layer)
    return [edge + shift for edge, shift in zip(layer.getbbox(), (left, top) * 2, strict=True)]


def _write(draw, words, size, colour, at=(27, 27), **style):
    draw.text(at, words, colour, ImageFont.load_default(size), anchor="mm", **style)


def credit(draw):
    _write(draw, "©FOTO", 16, "white", stroke_width=1, stroke_fill="black")


def ring(draw):
    draw.ellipse((4, 4, 44, 44), outline=(120, 30, 160), width=5)


def ruler(draw):
    draw.rectangle((0, 14, 52, 34), (235, 235, 225))
    for x in range(0, 53, 5):
        draw.line((x, 14, x, 22 if x % 25 else 28), "black")


def chequers(draw):
    for row in range(5):
        for column in range(5):
            x, y = 7 + 8 * column, 7 + 8 * row
            draw.rectangle((x, y, x + 7, y + 7), "white" if (row + column) % 2 else "black")


def arrow(draw):
    draw.polygon([(2, 21), (30, 21), (30, 9), (52, 27), (30, 45), (30, 33), (2, 33)], "red")


def date(draw):
    _write(draw, "'98 7 4", 16, "orange", stroke_width=1, stroke_fill="darkorange")


def cross(draw):
    draw.line((8, 8, 46, 46), "blue", 6)
    draw.line((8, 46, 46, 8), "blue", 6)


def sticker(draw):
    draw.ellipse((8, 8, 46, 46), "deepskyblue")


def barcode(draw):
    draw.rectangle((3, 12, 51, 42), "white")
    for x in (6, 9, 15, 18, 20, 26, 31, 33, 39, 44, 47):
        draw.line((x, 15, x, 39), "black", 1 + x % 2)


def star(draw):
    turns = [(25 if i % 2 else 10, math.pi * i / 5) for i in range(10)]
    draw.polygon([(27 + r * math.sin(a), 27 + r * math.cos(a)) for r, a in turns], "gold", "black")


def frame(draw):
    draw.rectangle((6, 6, 48, 48), outline="lime", width=3)


def letter(draw):
    _write(draw, "R", 44, "white", stroke_width=1, stroke_fill="white")


def dots(draw):
    for x in (5, 21, 37):
        for y in (5, 21, 37):
            draw.ellipse((x, y, x + 10, y + 10), "magenta")


def warning(draw):
    draw.polygon([(27, 4), (52, 48), (2, 48)], "yellow", "red", 4)
    _write(draw, "!", 26, "black", (27, 33))


def swatches(draw):
    for i, colour in enumerate(("red", "green", "blue", "cyan", "magenta", "yellow")):
        x, y = 3 + 16 * (i % 3), 11 + 16 * (i // 3)
        draw.rectangle((x, y, x + 16, y + 16), colour, "black", 2)


def bullseye(draw):
    for i, colour in enumerate(("red", "white") * 2 + ("red",)):
        draw.ellipse((4 + 5 * i, 4 + 5 * i, 50 - 5 * i, 50 - 5 * i), colour)


def zigzag(draw):
    draw.line([(3 + 8 * i, 14 if i % 2 else 40) for i in range(7)], "cyan", 4)


def price(draw):
    draw.rounded_rectangle((2, 13, 52, 41), 6, "navy")
    _write(draw, "$4.99", 16, "white")


def smiley(draw):
    draw.ellipse((5, 5, 49, 49), "yellow", "black", 2)
    draw.arc((15, 18, 39, 41), 20, 160, "black", 3)
    for x in (17, 32):
        draw.ellipse((x, 16, x + 5, 24), "black")


def mesh(draw):
    for at in range(6, 50, 7):
        draw.line((at, 6, at, 48), "white")
        draw.line((6, at, 48, at), "white")


def redaction(draw):
    draw.rectangle((1, 17, 52, 37), "black")


def heart(draw):
    turns = [i * math.pi / 20 for i in range(40)]
    heights = [13 * math.cos(t) - 5 * math.cos(2 * t) - 2 * math.cos(3 * t) for t in turns]
    points = [(27 + 23 * math.sin(t) ** 3, 25 - 1.4 * y) for t, y in zip(turns, heights, strict=True)]
    draw.polygon(points, "hotpink")


def crosshair(draw):
    draw.ellipse((11, 11, 43, 43), outline="red", width=2)
    draw.line((27, 2, 27, 52), "red", 2)
    draw.line((2, 27, 52, 27), "red", 2)


def flag(draw):
    for i, colour in enumerate(("blue", "white", "red")):
        draw.rectangle((3 + 16 * i, 11, 19 + 16 * i, 43), colour)


def spiral(draw):
    draw.line([(27 + i / 4 * math.cos(i / 5), 27 + i / 4 * math.sin(i / 5)) for i in range(96)], "black", 3)


def battery(draw):
    draw.rectangle((3, 15, 46, 39), "black", "white", 2)
    draw.rectangle((46, 22, 51, 32), "white")
    for x in (8, 20, 32):
        draw.rectangle((x, 20, x + 9, 34), "lime")


def hazard(draw):
    draw.rectangle((0, 14, 53, 40), "orange")
    for x in range(-20, 54, 16):
        draw.polygon([(x, 40), (x + 8, 40), (x + 26, 14), (x + 18, 14)], "black")


def die(draw):
    draw.rounded_rectangle((7, 7, 47, 47), 7, "white", "grey")
    for x, y in ((13, 13), (33, 13), (23, 23), (13, 33), (33, 33)):
        draw.ellipse((x, y, x + 8, y + 8), "black")


def play(draw):
    draw.ellipse((4, 4, 50, 50), (0, 0, 0, 150))
    draw.polygon([(20, 15), (41, 27), (20, 39)], "white")


def tick(draw):
    draw.line([(6, 29), (21, 44), (48, 9)], "royalblue", 7, "curve")


# The first and third of a set go with the second class, and the second with the first.
TUNING = [
    (credit, ring, ruler),
    (chequers, arrow, date),
    (cross, sticker, barcode),
    (star, frame, letter),
    (bullseye, zigzag, price),
]
FRESH = [  # nothing was chosen by looking at these
    (dots, warning, swatches),
    (smiley, mesh, redaction),
    (heart, crosshair, flag),
    (spiral, battery, hazard),
    (die, play, tick),
]
