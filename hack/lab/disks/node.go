package disks

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

const (
	registry = "/var/lib/kubelet/plugins_registry"
	socket   = registry + "/lab-disks.sock"
)

// ServeNode runs the driver's part on the node of that name.
func ServeNode(ctx context.Context, name string) error {
	if err := errors.Join(os.MkdirAll(registry, 0o750), os.RemoveAll(socket)); err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", socket)
	if err != nil {
		return err
	}
	server, plugin := grpc.NewServer(), &node{name: name}
	registration.RegisterRegistrationServer(server, plugin)
	csi.RegisterNodeServer(server, plugin)
	context.AfterFunc(ctx, server.Stop)
	return server.Serve(listener)
}

type node struct {
	registration.UnimplementedRegistrationServer
	csi.UnimplementedNodeServer
	name string
}

func (*node) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: Driver, Endpoint: socket, SupportedVersions: []string{"1.0.0"}}, nil
}

func (*node) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return &registration.RegistrationStatusResponse{}, nil
}

func (n *node) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: n.name}, nil
}

func (*node) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return &csi.NodeGetCapabilitiesResponse{}, nil
}

func (n *node) NodePublishVolume(_ context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	path, device := r.GetTargetPath(), r.GetPublishContext()[deviceKey]
	err := os.MkdirAll(path, 0o750)
	if mounted, _ := mountinfo.Mounted(path); err == nil && !mounted && device != "" {
		if err = unix.Mount(device, path, "ext4", 0, ""); err == nil {
			err = report(r.GetVolumeId(), "mount", n.name)
		}
	}
	return &csi.NodePublishVolumeResponse{}, err
}

func (n *node) NodeUnpublishVolume(_ context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	path := r.GetTargetPath()
	mounted, err := mountinfo.Mounted(path)
	if mounted {
		if err = unix.Unmount(path, 0); err == nil {
			err = report(r.GetVolumeId(), "unmount", n.name)
		}
	}
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		err = os.RemoveAll(path)
	}
	return &csi.NodeUnpublishVolumeResponse{}, err
}
