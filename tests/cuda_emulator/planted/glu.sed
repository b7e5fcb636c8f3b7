# An overrun: the last pack writes one element too many.
s/store(p\.y + at, left, y)/store(p.y + at, left + 1, y)/
