# `make install`, `make uninstall` and `make deb`; docs/embedding.md is the manual.
.PHONY: install uninstall deb test-install

PREFIX ?= /usr/local
# The script gets these through the environment, where a space or a quote does no harm. Make itself passes on DESTDIR,
# BINDIR, LIBDIR and INCLUDEDIR, which have no default here.
install uninstall: export PREFIX := $(PREFIX)
INSTALL_RILLE = scripts/install $(LIBRARY) $(LINK_COMMAND)

# Parquet's plug-in needs micromamba, and the rest is of use without it.
install: all
	@$(MAKE) --no-print-directory --silent $(PARQUET)/rille-parquet || true
	@$(INSTALL_RILLE)

uninstall:
	@scripts/install --remove

deb: ranks parquet
	@scripts/install-packages deb
	@rm -rf $(BUILD)/deb
	@DESTDIR=$(BUILD)/deb/debian/rille PREFIX=/usr BINDIR= INCLUDEDIR= \
		LIBDIR=lib/$$(dpkg-architecture --query DEB_HOST_MULTIARCH) $(INSTALL_RILLE) >/dev/null
	@scripts/deb $(BUILD)/deb $(VERSION)

test-install: deb
	@scripts/install-packages test embedding
	+@$(call side_by_side,$(BUILD)/rille test,$(call specs_in,tests/install))
