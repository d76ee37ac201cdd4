package node

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/bundle"
)

// handlers are the runtimes in containerd's configuration.
type handlers struct {
	Default string             `json:"defaultRuntimeName"`
	ByName  map[string]handler `json:"runtimes"`
}

type handler struct {
	Options  struct{ BinaryName string } `json:"options"`
	BaseSpec string                      `json:"baseRuntimeSpec"`
	Network  string                      `json:"cniConfDir"`
}

func (h handler) binary() string { return cmp.Or(h.Options.BinaryName, "runc") }

// HasDrover reports whether the containerd that gave a status has the Drover runtime.
func HasDrover(status *cri.StatusResponse) bool {
	return slices.ContainsFunc(status.GetRuntimeHandlers(), func(h *cri.RuntimeHandler) bool { return h.GetName() == v1alpha1.RuntimeClass })
}

// FollowDrover sends whether containerd has the Drover runtime, and then each change, until ctx ends. A containerd
// that does not answer is taken to be as it was.
func (r *Runtime) FollowDrover(ctx context.Context, interval time.Duration) <-chan bool {
	changes := make(chan bool)
	var last *bool
	go wait.UntilWithContext(ctx, func(ctx context.Context) {
		status, err := r.cri.Status(ctx, &cri.StatusRequest{})
		if has := HasDrover(status); err == nil && (last == nil || *last != has) {
			select {
			case changes <- has:
				last = &has
			case <-ctx.Done():
			}
		}
	}, interval)
	return changes
}

// OwnSetup describes what a sandbox's runtime has that Drover's has not, or returns "".
func (r *Runtime) OwnSetup(ctx context.Context, sandbox bundle.Bundle) (string, error) {
	pod, err := r.cri.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: sandbox.ID()})
	if err != nil {
		return "", fmt.Errorf("ask containerd: %w", err)
	}
	status, err := r.cri.Status(ctx, &cri.StatusRequest{Verbose: true})
	if err != nil {
		return "", fmt.Errorf("ask containerd: %w", err)
	}
	var config struct{ Containerd handlers }
	if err := json.Unmarshal([]byte(status.GetInfo()["config"]), &config); err != nil {
		return "", fmt.Errorf("read containerd's configuration: %w", err)
	}
	return config.Containerd.ownSetup(pod.GetStatus().GetRuntimeHandler()), nil
}

// ownSetup passes over a base spec or a network that the default runtime has too: no pod has chosen those.
func (h handlers) ownSetup(name string) string {
	name = cmp.Or(name, h.Default)
	own, known := h.ByName[name]
	usual, drovers := h.ByName[h.Default], h.ByName[v1alpha1.RuntimeClass]
	has := func(what, value string) string {
		return fmt.Sprintf("the pod's runtime %s has the %s %q", name, what, value)
	}
	switch {
	case !known:
		return fmt.Sprintf("the pod's runtime %s has settings that containerd no longer knows", name)
	case filepath.Base(own.binary()) != filepath.Base(drovers.binary()):
		return has("binary", own.binary())
	case own.BaseSpec != drovers.BaseSpec && own.BaseSpec != usual.BaseSpec:
		return has("base spec", own.BaseSpec)
	case own.Network != drovers.Network && own.Network != usual.Network:
		return has("CNI configuration", own.Network)
	}
	return ""
}
