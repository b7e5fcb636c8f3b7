# The HTTP server is a plug-in, so that a run that serves nothing does not load libmicrohttpd.
