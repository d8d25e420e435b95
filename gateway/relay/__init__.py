"""The process that harnesses talk to. It routes the request, streams the reply and records afterwards."""
