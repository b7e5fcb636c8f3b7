# The count of a tile's finished splits starts from whatever the workspace held.
s/p\.splits\.arrivals\[i\] = 0;/continue;/
