package node

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"drover.dev/drover/network/kept"
)

// IPAM says where the node's pods get their addresses from. It names nothing for a plugin that Drover does not know.
type IPAM struct {
	// Configured means that the node has a CNI configuration.
	Configured bool
	// HostLocal is the folder of that plugin.
	HostLocal kept.HostLocal
	Calico    bool
}

// IPAM goes by containerd's CNI configuration.
func (r *Runtime) IPAM(ctx context.Context) (IPAM, error) {
	status, err := r.cri.Status(ctx, &cri.StatusRequest{Verbose: true})
	if err != nil {
		return IPAM{}, fmt.Errorf("ask containerd: %w", err)
	}
	var config struct {
		Networks []struct {
			Config struct {
				Name    string
				Plugins []struct{ Source string }
			}
		}
	}
	if err := json.Unmarshal([]byte(status.GetInfo()["cniconfig"]), &config); err != nil {
		return IPAM{}, fmt.Errorf("read containerd's CNI configuration: %w", err)
	}
	for _, network := range config.Networks {
		for _, source := range network.Config.Plugins {
			var plugin struct {
				Type string
				IPAM struct{ Type, DataDir string }
			}
			switch {
			case json.Unmarshal([]byte(source.Source), &plugin) != nil:
			case plugin.IPAM.Type == "calico-ipam":
				return IPAM{Configured: true, Calico: true}, nil
			// flannel writes the configuration of its delegate only as it runs.
			case plugin.IPAM.Type == "host-local", plugin.Type == "flannel" && plugin.IPAM.Type == "":
				return IPAM{Configured: true, HostLocal: kept.HostLocal(filepath.Join(cmp.Or(plugin.IPAM.DataDir, kept.UsualHostLocal), network.Config.Name))}, nil
			}
		}
	}
	// The first network is containerd's own, for loopback.
	return IPAM{Configured: len(config.Networks) > 1}, nil
}

// Sandbox is a pod's.
type Sandbox struct {
	Pod     types.UID
	Created time.Time
	// Ready is false once it has begun to stop, which comes before the CNI takes its addresses back.
	Ready bool
}

// Sandbox returns nil if containerd has none with that ID.
func (r *Runtime) Sandbox(ctx context.Context, id string) (*Sandbox, error) {
	if id == "" {
		return nil, nil
	}
	response, err := r.cri.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: id})
	if status.Code(err) == codes.NotFound {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("ask containerd: %w", err)
	}
	s := response.GetStatus()
	return &Sandbox{types.UID(s.GetMetadata().GetUid()), time.Unix(0, s.GetCreatedAt()), s.GetState() == cri.PodSandboxState_SANDBOX_READY}, nil
}

// RunsSandbox returns a test of whether the one with an ID is ready.
func (r *Runtime) RunsSandbox(ctx context.Context) func(id string) (bool, error) {
	return func(id string) (bool, error) {
		sandbox, err := r.Sandbox(ctx, id)
		return sandbox != nil && sandbox.Ready, err
	}
}

// StopSandbox has the kubelet make the pod's sandbox anew.
func (r *Runtime) StopSandbox(ctx context.Context, id string) error {
	_, err := r.cri.StopPodSandbox(ctx, &cri.StopPodSandboxRequest{PodSandboxId: id})
	return err
}
