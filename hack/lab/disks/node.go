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
	stages := &csi.NodeServiceCapability_RPC{Type: csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME}
	return &csi.NodeGetCapabilitiesResponse{Capabilities: []*csi.NodeServiceCapability{{Type: &csi.NodeServiceCapability_Rpc{Rpc: stages}}}}, nil
}

func (n *node) NodeStageVolume(_ context.Context, r *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	mounted, err := mount(r.GetPublishContext()[deviceKey], r.GetStagingTargetPath(), 0)
	if mounted {
		err = report(r.GetVolumeId(), "mount", n.name)
	}
	return &csi.NodeStageVolumeResponse{}, err
}

func (n *node) NodeUnstageVolume(_ context.Context, r *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	unmounted, err := unmount(r.GetStagingTargetPath())
	if unmounted {
		err = report(r.GetVolumeId(), "unmount", n.name)
	}
	return &csi.NodeUnstageVolumeResponse{}, err
}

func (*node) NodePublishVolume(_ context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	_, err := mount(r.GetStagingTargetPath(), r.GetTargetPath(), unix.MS_BIND)
	return &csi.NodePublishVolumeResponse{}, err
}

func (*node) NodeUnpublishVolume(_ context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	_, err := unmount(r.GetTargetPath())
	if err == nil {
		err = os.RemoveAll(r.GetTargetPath())
	}
	return &csi.NodeUnpublishVolumeResponse{}, err
}

// mount makes only the folder for an inline volume, which has no source.
func mount(source, path string, flags uintptr) (changed bool, err error) {
	err = os.MkdirAll(path, 0o750)
	if mounted, _ := mountinfo.Mounted(path); err != nil || mounted || source == "" {
		return false, err
	}
	err = unix.Mount(source, path, "ext4", flags, "")
	return err == nil, err
}

func unmount(path string) (changed bool, err error) {
	mounted, err := mountinfo.Mounted(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if mounted {
		err = unix.Unmount(path, 0)
	}
	return mounted && err == nil, err
}
