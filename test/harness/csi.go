package harness

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"drover.dev/drover/hack/lab/cluster"
)

// The tests are their own CSI driver. A disk is an ext4 image, and each attachment a loop
// device with a page cache of its own, so that a node sees only what the last one wrote out.
// The nodes that share a ReadWriteMany disk share one device.

const (
	diskDriver = "disks.test.drover.dev"
	diskSocket = "/var/lib/kubelet/plugins_registry/test-disks.sock"
)

var startDiskDriver = sync.OnceValue(func() error {
	for _, node := range Lab.Nodes {
		_ = os.Remove(node.Path(diskSocket)) // It is an earlier run's, if there is one.
		listener, err := new(net.ListenConfig).Listen(context.Background(), "unix", node.Path(diskSocket))
		if err != nil {
			return err
		}
		server, plugin := grpc.NewServer(), &DiskPlugin{Node: node}
		registration.RegisterRegistrationServer(server, plugin)
		csi.RegisterNodeServer(server, plugin)
		go func() { _ = server.Serve(listener) }()
	}
	go func() {
		for range time.Tick(PollInterval) {
			if err := attachDisks(context.Background()); err != nil {
				log.Print("attach the test disks: ", err)
			}
		}
	}()
	return client.IgnoreAlreadyExists(API.Create(context.Background(), &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: diskDriver}}))
})

// disks holds each *disk by the name of its PersistentVolume.
var disks sync.Map

type disk struct {
	image  string
	shared bool

	mu sync.Mutex
	// devices holds the loop device of each node that has the disk attached.
	devices map[string]string
	// history lists each attachment, mount, unmount and detachment, with its node.
	history []string
}

func (d *disk) Events() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return append([]string(nil), d.history...)
}

// Claim makes a disk, and a claim of the same name that is bound to it.
func (s *Space) Claim(name string, mode corev1.PersistentVolumeAccessMode) (corev1.VolumeSource, *disk) {
	s.Helper()
	require.NoError(s, startDiskDriver())
	d := &disk{image: filepath.Join(s.TempDir(), "disk"), shared: mode == corev1.ReadWriteMany, devices: map[string]string{}}
	_, err := cluster.Output(exec.Command("mkfs.ext4", "-q", d.image, "32M"))
	require.NoError(s, err)
	handle := s.Namespace + "-" + name
	disks.Store(handle, d)
	s.Bind(name, mode, corev1.PersistentVolumeSpec{PersistentVolumeSource: corev1.PersistentVolumeSource{
		CSI: &corev1.CSIPersistentVolumeSource{Driver: diskDriver, VolumeHandle: handle, FSType: "ext4"},
	}})
	// The driver must outlive the pods.
	s.Cleanup(func() {
		s.DeleteWorkloads()
		Eventually(s.T, func() error {
			d.mu.Lock()
			defer d.mu.Unlock()
			return Expect(len(d.devices) == 0, "disk %s is still attached: %v", name, d.history)
		})
	})
	return Claimed(name), d
}

func Claimed(name string) corev1.VolumeSource {
	return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
}

func (s *Space) Bind(name string, mode corev1.PersistentVolumeAccessMode, spec corev1.PersistentVolumeSpec) {
	s.Helper()
	spec.AccessModes, spec.Capacity = []corev1.PersistentVolumeAccessMode{mode}, corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("32Mi")}
	volume := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: s.Namespace + "-" + name}, Spec: spec}
	require.NoError(s, API.Create(s.Context(), volume))
	s.Cleanup(func() { assert.NoError(s, API.Delete(context.Background(), volume)) })
	Await(s, volume, "available", func(v *corev1.PersistentVolume) bool { return v.Status.Phase == corev1.VolumeAvailable })
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PersistentVolumeClaimSpec{
		AccessModes: spec.AccessModes, VolumeName: volume.Name, Resources: corev1.VolumeResourceRequirements{Requests: spec.Capacity},
	}}
	s.Create(claim)
	Await(s, claim, "bound", func(c *corev1.PersistentVolumeClaim) bool { return c.Status.Phase == corev1.ClaimBound })
}

// attachDisks does what a CSI driver's attacher does.
func attachDisks(ctx context.Context) error {
	var attachments storagev1.VolumeAttachmentList
	err := API.List(ctx, &attachments)
	for i := range attachments.Items {
		attachment := &attachments.Items[i]
		if found, ours := disks.Load(*attachment.Spec.Source.PersistentVolumeName); ours {
			err = errors.Join(err, client.IgnoreNotFound(found.(*disk).reconcile(ctx, attachment)))
		}
	}
	return err
}

func (d *disk) reconcile(ctx context.Context, attachment *storagev1.VolumeAttachment) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	node := attachment.Spec.NodeName
	device, attached := d.devices[node]
	switch {
	case attachment.DeletionTimestamp != nil:
		if delete(d.devices, node); attached {
			d.history = append(d.history, "detach "+node)
		}
		if attached && (!d.shared || len(d.devices) == 0) {
			if _, err := cluster.Output(exec.Command("losetup", "--detach", device)); err != nil {
				return err
			}
		}
		controllerutil.RemoveFinalizer(attachment, KeepFinalizer)
		return API.Update(ctx, attachment)
	case controllerutil.AddFinalizer(attachment, KeepFinalizer):
		return API.Update(ctx, attachment)
	case attachment.Status.Attached:
		return nil
	case !attached:
		losetup := exec.Command("losetup", "--find", "--show", d.image)
		if d.shared {
			losetup.Args = append(losetup.Args, "--nooverlap")
		}
		output, err := cluster.Output(losetup)
		if err != nil {
			return err
		}
		d.devices[node], d.history = strings.TrimSpace(output), append(d.history, "attach "+node)
	}
	attachment.Status.Attached = true
	return API.Status().Update(ctx, attachment)
}

// DiskPlugin is the driver's part on one node.
type DiskPlugin struct {
	registration.UnimplementedRegistrationServer
	csi.UnimplementedNodeServer
	Node *cluster.Machine
}

func (*DiskPlugin) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: diskDriver, Endpoint: diskSocket, SupportedVersions: []string{"1.0.0"}}, nil
}

func (*DiskPlugin) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return &registration.RegistrationStatusResponse{}, nil
}

func (p *DiskPlugin) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: p.Node.Name}, nil
}

func (*DiskPlugin) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return &csi.NodeGetCapabilitiesResponse{}, nil
}

func (p *DiskPlugin) NodePublishVolume(ctx context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	return &csi.NodePublishVolumeResponse{}, p.Strike(ctx, r.GetVolumeId(), "mount", `mkdir -p "$1"; mountpoint -q "$1" || mount "$2" "$1"`, r.GetTargetPath())
}

func (p *DiskPlugin) NodeUnpublishVolume(ctx context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	return &csi.NodeUnpublishVolumeResponse{}, p.Strike(ctx, r.GetVolumeId(), "unmount", `! mountpoint -q "$1" || umount "$1"; [ ! -d "$1" ] || rmdir "$1"`, r.GetTargetPath())
}

func (p *DiskPlugin) Strike(ctx context.Context, handle, verb, script, path string) error {
	found, _ := disks.LoadOrStore(handle, &disk{}) // An earlier run may have left one mounted.
	d := found.(*disk)
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, err := p.Node.Run(ctx, "sh", "-ec", script, "sh", path, d.devices[p.Node.Name]); err != nil {
		return fmt.Errorf("%s %s: %w", verb, handle, err)
	}
	d.history = append(d.history, verb+" "+p.Node.Name)
	return nil
}
