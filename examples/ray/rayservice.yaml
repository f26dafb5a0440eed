# kubectl apply -f rayservice.yaml, on a cluster with the KubeRay operator. See docs/deploy.md, under Ray Serve.
# Replace both images with one of your own that has handrail[ray] installed: the Dockerfile beside this file makes it.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: handrail
spec:
  serveConfigV2: |
    applications:
      - name: handrail
        route_prefix: /
        import_path: handrail.deploy.ray_serve:application
        args:  # the model, and any settings
          model: HuggingFaceTB/SmolLM2-360M-Instruct
          max_batch_size: 32
        deployments:
          - name: Handrail
            autoscaling_config:
              min_replicas: 2
              max_replicas: 8
              target_ongoing_requests: 16  # half a batch, which leaves room while another replica loads
              upscale_delay_s: 30
              downscale_delay_s: 600
            ray_actor_options:
              num_cpus: 4  # also the replica's threads. For a GPU, add num_gpus: 1 here and nvidia.com/gpu below.
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # no replica on the head
      template:
        spec:
          containers:
            - name: ray-head
              image: handrail-ray:1
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: handrail-ray:1
                envFrom:
                  - secretRef: {name: handrail, optional: true}  # HANDRAIL_API_KEY, HF_TOKEN
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
