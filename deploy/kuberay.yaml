# An example that has never been applied to a Kubernetes cluster. Its application is that of
# serve.yaml. It needs the KubeRay operator; an image of rayproject/ray with twinkv[cluster,cuda]
# installed; a Secret `twinkv` with `api-key`; and a ReadWriteMany claim `twinkv-cache`.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: twinkv
spec:
  serveConfigV2: |
    applications:
      - name: twinkv
        route_prefix: /
        import_path: twinkv_server.cluster.application:build
        args:
          serve: Qwen/Qwen3.5-27B --host 0.0.0.0 --replicas 4 --tensor-parallel 2
  rayClusterConfig:
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image your-image-with-twinkv
              env: &env
                - name: TWINKV_API_KEY
                  valueFrom: {secretKeyRef: {name: twinkv, key: api-key}}
                - {name: TWINKV_CACHE_DIR, value: /cache/twinkv}
                - {name: HF_HOME, value: /cache/huggingface}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources: {limits: {cpu: "4", memory: 16Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 90
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources: {limits: {nvidia.com/gpu: "2", cpu: "16", memory: 96Gi}}
                volumeMounts:
                  - {name: cache, mountPath: /cache}
            volumes:
              - {name: cache, persistentVolumeClaim: {claimName: twinkv-cache}}
