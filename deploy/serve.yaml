# `serve run deploy/serve.yaml`, on a Ray whose nodes have twinkv[cluster,cuda] installed.
# Set TWINKV_API_KEY on every node, and TWINKV_CACHE_DIR to a folder that they share.
# Tested with other args: a small model, two replicas and no GPU, on a one-node Ray.
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: twinkv
    route_prefix: /
    import_path: twinkv_server.cluster.application:build
    args:
      # What would follow `twinkv serve`. --host says which checks apply; Serve does the listening.
      serve: Qwen/Qwen3.5-27B --host 0.0.0.0 --replicas 4 --tensor-parallel 2
