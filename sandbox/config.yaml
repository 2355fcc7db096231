# A list here replaces the sandbox's own, so its default plugins are repeated.
tasks:
  task-plugins:
    enabled-plugins: [container, sidecar, k8s-array, connector-service, echo, pytorch]
    default-for-task-types:
      container: container
      container_array: k8s-array
      sidecar: sidecar
      pytorch: pytorch
