"""The wire APIs. Each only translates: none knows of templates, the cache or an engine.

    body -> reader -> GenerationRequest        reply events -> writer -> JSON or a stream

Each API is a folder (`chat`, `completions`, `messages`, `responses`) that imports no other API:

    reader.py   the request's shape, and `read`, which turns a body into an `Exchange`
    writer.py   a `Writer` for one reply, and `error_body`, which words a refusal

To add an API, write those two files and add a row to `routes.APIS`. The server and the cluster's
gateway both take their routes from that table. `wire.py` defines what the two files must provide,
`shared/` has parts to build them from, and `completions/` is the smallest example.
"""
