// Package shim wraps containerd's runc task service. For most of a pod's life
// every call passes through. Around a migration the wrapper can park the pod's
// containers, restore them, answer their probes and keep them from restarting.
package shim

import (
	"context"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/manager"
	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/task"
	"github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/containerd/v2/pkg/shutdown"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/go-runc"
	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"
	"github.com/containerd/ttrpc"

	shimv1 "drover.dev/drover/proto/shim/v1"
	"drover.dev/drover/shim/fence"
)

// RuntimeType is the shim's name in containerd's configuration.
const RuntimeType = "io.containerd.drover.v2"

// Run is the shim's main function.
func Run(ctx context.Context) {
	registry.Register(&plugin.Registration{
		Type:     plugins.TTRPCPlugin,
		ID:       "task",
		Requires: []plugin.Type{plugins.EventPlugin, plugins.InternalPlugin},
		InitFn:   initPlugin,
	})
	shim.Run(ctx, cleaner{manager.NewShimManager(RuntimeType)})
}

func initPlugin(ic *plugin.InitContext) (any, error) {
	publisher, err := ic.GetByID(plugins.EventPlugin, "publisher")
	if err != nil {
		return nil, err
	}
	stop, err := ic.GetByID(plugins.InternalPlugin, "shutdown")
	if err != nil {
		return nil, err
	}
	stock, err := task.NewTaskService(ic.Context, publisher.(shim.Publisher), stop.(shutdown.Service))
	if err != nil {
		return nil, err
	}
	takeOverReaping(ic.Context)
	runc.Monitor = newLastingParent(runc.Monitor)
	p := newPod(ic.Context, stock, publisher.(shim.Publisher), fence.Node, askAgent)
	stop.(shutdown.Service).RegisterCallback(p.lowerFacade)
	return p, nil
}

// RegisterTTRPC serves containerd and the agent on the shim's one socket.
func (p *pod) RegisterTTRPC(server *ttrpc.Server) error {
	taskapi.RegisterTTRPCTaskService(server, &tasks{p.stock, p})
	shimv1.RegisterPodService(server, p)
	return nil
}
