package nodesetup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	introspection "github.com/containerd/containerd/api/services/introspection/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/apimachinery/pkg/util/version"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/nodesetup/containerdconf"
	"drover.dev/drover/kubelet-plugin/node"
)

const (
	callTimeout  = 20 * time.Second
	startTimeout = 2 * time.Minute
	pollInterval = 100 * time.Millisecond
)

var oldestContainerd = version.MajorMinor(2, 0)

// Containerd says which containerd to set up. What is empty is learnt from the running one.
type Containerd struct {
	Config string `json:"config"`
	// Unit is the systemd service that restarts it.
	Unit string `json:"unit"`
}

// daemon is the node's containerd.
type daemon struct {
	Containerd
	socket string
}

// facts are what a running containerd says of itself.
type facts struct {
	version     string
	hasRuntime  bool
	snapshotter string
	// programDir is a folder that containerd puts first in its PATH for programs from elsewhere, unless that is turned off.
	programDir string
	// pods are those that run on the Drover runtime, as NAMESPACE/NAME.
	pods []string
}

// ask makes a new connection, so that it never waits out the back-off of one that a restart broke.
func (d daemon) ask(ctx context.Context) (f facts, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	conn, err := grpc.NewClient("unix://"+d.socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return f, err
	}
	defer conn.Close()
	runtime := cri.NewRuntimeServiceClient(conn)
	release, err := runtime.Version(ctx, &cri.VersionRequest{})
	if err != nil {
		return f, fmt.Errorf("no CRI runtime answers at %s (--containerd-socket): %w", d.socket, err)
	}
	f.version = release.GetRuntimeVersion()
	if have, err := version.ParseGeneric(f.version); release.GetRuntimeName() != "containerd" || err != nil || have.LessThan(oldestContainerd) {
		return f, fmt.Errorf("the node runs %s %s, and Drover needs containerd %s or newer", release.GetRuntimeName(), f.version, oldestContainerd)
	}
	status, statusErr := runtime.Status(ctx, &cri.StatusRequest{})
	f.hasRuntime = node.HasDrover(status)
	sandboxes, listErr := runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: &cri.PodSandboxFilter{
		State: &cri.PodSandboxStateValue{State: cri.PodSandboxState_SANDBOX_READY},
	}})
	for _, sandbox := range sandboxes.GetItems() {
		if sandbox.GetRuntimeHandler() == v1alpha1.RuntimeClass {
			f.pods = append(f.pods, sandbox.GetMetadata().GetNamespace()+"/"+sandbox.GetMetadata().GetName())
		}
	}
	opt, pluginsErr := introspection.NewIntrospectionClient(conn).Plugins(ctx, &introspection.PluginsRequest{Filters: []string{"id==opt"}})
	for _, plugin := range opt.GetPlugins() {
		if plugin.GetInitErr() == nil {
			f.programDir = filepath.Join(plugin.GetExports()["path"], "bin")
		}
	}
	images, imagesErr := cri.NewImageServiceClient(conn).ImageFsInfo(ctx, &cri.ImageFsInfoRequest{})
	if disks := images.GetImageFilesystems(); len(disks) > 0 {
		f.snapshotter = strings.TrimPrefix(filepath.Base(disks[0].GetFsId().GetMountpoint()), "io.containerd.snapshotter.v1.")
	}
	if err := errors.Join(statusErr, listErr, pluginsErr, imagesErr); err != nil {
		return f, fmt.Errorf("ask containerd: %w", err)
	}
	return f, nil
}

// locate fills in what the operator did not say, and fails unless containerd may be restarted.
func (d *daemon) locate(ctx context.Context) error {
	args, unit, err := serverOf(d.socket)
	if err != nil {
		return err
	}
	if d.templated() {
		d.Config = cmp.Or(d.Config, rancherHome()+"/agent/etc/containerd/config.toml")
	}
	d.Config = cmp.Or(d.Config, flagValue(args, "--config", "-config", "-c"), defaultContainerdConfig)
	if d.Unit = cmp.Or(d.Unit, unit); d.Unit == "" {
		return errors.New("containerd runs in no systemd service; name the one that restarts it with --containerd-unit")
	}
	if !filepath.IsAbs(d.Config) {
		return fmt.Errorf("give the whole path of containerd's configuration, %s, with --containerd-config", d.Config)
	}
	return d.requireSafeRestart(ctx)
}

func (d daemon) templated() bool { return d.socket == rancherSocket }

func (d daemon) withRuntime(dropIn string) (containerdconf.Files, error) {
	if d.templated() {
		return containerdconf.AddToTemplate(d.Config, dropIn)
	}
	return containerdconf.Add(d.Config, dropIn)
}

func (d daemon) withoutRuntime() (containerdconf.Files, error) {
	if d.templated() {
		return containerdconf.RemoveFromTemplate(d.Config)
	}
	return containerdconf.Remove(d.Config)
}

// requireSafeRestart refuses a service whose restart would take the pods' shims along.
func (d daemon) requireSafeRestart(ctx context.Context) error {
	mode, err := systemctl(ctx, "show", "--property=KillMode", "--value", d.Unit)
	if err == nil && mode != "process" && mode != "none" {
		err = fmt.Errorf("%s has KillMode=%s, so restarting it would kill the node's pods; give it KillMode=process", d.Unit, mode)
	}
	return err
}

// reconfigure applies files, and restarts containerd if it does not run with them yet. If it then does not come back
// as wanted, the files are put back.
func (d daemon) reconfigure(ctx context.Context, files containerdconf.Files, has, wants bool) (restarted bool, err error) {
	undo, err := apply(files)
	if restarted = err == nil && (len(undo) > 0 || has != wants); restarted {
		err = d.restart(ctx, &wants)
	}
	if err == nil {
		return restarted, nil
	}
	if _, undoErr := apply(undo); undoErr != nil || !restarted {
		return restarted, errors.Join(err, undoErr)
	}
	return true, errors.Join(fmt.Errorf("%w; its configuration is as before", err), d.restart(context.WithoutCancel(ctx), nil))
}

// restart returns when containerd answers. If hasRuntime is set, it must be true of that containerd.
func (d daemon) restart(ctx context.Context, hasRuntime *bool) error {
	if _, err := systemctl(ctx, "restart", d.Unit); err != nil {
		return err
	}
	switch now, err := awaitStart(ctx, startTimeout, d.ask); {
	case err != nil:
		return fmt.Errorf("containerd did not come back (see `journalctl -u %s`): %w", d.Unit, err)
	case hasRuntime != nil && now.hasRuntime != *hasRuntime:
		return fmt.Errorf("containerd did not follow the change to %s: if it reads another file, name that with --containerd-config, "+
			"and remove any runtime named %s that was added by hand", d.Config, v1alpha1.RuntimeClass)
	}
	return nil
}
