# The HTTP server is a plug-in, so that a run that serves nothing does not load libmicrohttpd.
binaries: $(BUILD)/librille_server.so

# It is never unloaded, since a server may be closed by the collector.
$(BUILD)/librille_server.so: host/io/server/plugin.c host/include/ffi/server.h mk/plugins.map \
		| $(BUILD)/obj/libraries-checked
	@echo "link $@"
	@$(CC) $(RILLE_CFLAGS) -shared -Wl,-z,nodelete,--version-script=mk/plugins.map $(LDFLAGS) -o $@ $< -lmicrohttpd \
		$(KEEP_WARNINGS)
