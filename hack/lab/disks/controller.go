package disks

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

const (
	imageDir  = "/var/lib/lab-disks"
	finalizer = Driver + "/attached"
)

// Control does what a driver's provisioner and attacher do.
func Control(ctx context.Context, config *rest.Config) error {
	mgr, err := manager.New(config, manager.Options{Metrics: metricsserver.Options{BindAddress: "0"}})
	if err != nil {
		return err
	}
	api := mgr.GetClient()
	err = errors.Join(os.MkdirAll(imageDir, 0o700),
		builder.ControllerManagedBy(mgr).For(&corev1.PersistentVolumeClaim{}).Complete(reconcile.AsReconciler(api, provisioner{api})),
		builder.ControllerManagedBy(mgr).For(&corev1.PersistentVolume{}).Complete(reconcile.AsReconciler(api, reclaimer{api})),
		builder.ControllerManagedBy(mgr).For(&storagev1.VolumeAttachment{}).Complete(reconcile.AsReconciler(api, attacher{api, map[attachment]*os.File{}})))
	if err != nil {
		return err
	}
	return mgr.Start(ctx)
}

func run(ctx context.Context, name string, args ...string) (string, error) {
	output, err := exec.CommandContext(ctx, name, args...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", name, err, output)
	}
	return strings.TrimSpace(string(output)), nil
}

type provisioner struct{ api client.Client }

func (p provisioner) Reconcile(ctx context.Context, claim *corev1.PersistentVolumeClaim) (reconcile.Result, error) {
	if claim.Annotations["volume.kubernetes.io/storage-provisioner"] != Driver || claim.Spec.VolumeName != "" {
		return reconcile.Result{}, nil
	}
	name, size := "pvc-"+string(claim.UID), claim.Spec.Resources.Requests.Storage()
	if _, err := os.Stat(filepath.Join(imageDir, name)); err != nil {
		if _, err := run(ctx, "mkfs.ext4", "-q", filepath.Join(imageDir, name), fmt.Sprint(size.Value()>>10, "k")); err != nil {
			return reconcile.Result{}, err
		}
	}
	return reconcile.Result{}, client.IgnoreAlreadyExists(p.api.Create(ctx, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": Driver}},
		Spec: corev1.PersistentVolumeSpec{
			AccessModes: claim.Spec.AccessModes, Capacity: corev1.ResourceList{corev1.ResourceStorage: *size}, StorageClassName: *claim.Spec.StorageClassName,
			ClaimRef:                      &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			PersistentVolumeSource:        corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: Driver, VolumeHandle: name, FSType: "ext4"}},
		},
	}))
}

type reclaimer struct{ api client.Client }

func (r reclaimer) Reconcile(ctx context.Context, volume *corev1.PersistentVolume) (reconcile.Result, error) {
	if volume.Spec.CSI == nil || volume.Spec.CSI.Driver != Driver || volume.Status.Phase != corev1.VolumeReleased {
		return reconcile.Result{}, nil
	}
	return reconcile.Result{}, errors.Join(os.RemoveAll(filepath.Join(imageDir, volume.Name)), client.IgnoreNotFound(r.api.Delete(ctx, volume)))
}

type attachment struct{ disk, node string }

type attacher struct {
	api client.Client
	// devices are held open. Each goes with its last user, so the lab leaves none on the host however it ends.
	devices map[attachment]*os.File
}

func (a attacher) Reconcile(ctx context.Context, object *storagev1.VolumeAttachment) (reconcile.Result, error) {
	if object.Spec.Attacher != Driver {
		return reconcile.Result{}, nil
	}
	key := attachment{*object.Spec.Source.PersistentVolumeName, object.Spec.NodeName}
	var err error
	switch {
	case object.DeletionTimestamp != nil:
		controllerutil.RemoveFinalizer(object, finalizer)
		err = errors.Join(a.detach(key), a.api.Update(ctx, object))
	case controllerutil.AddFinalizer(object, finalizer):
		err = a.api.Update(ctx, object)
	case !object.Status.Attached:
		if err = a.attach(ctx, key); err == nil {
			object.Status.Attached, object.Status.AttachmentMetadata = true, map[string]string{deviceKey: a.devices[key].Name()}
			err = a.api.Status().Update(ctx, object)
		}
	}
	return reconcile.Result{}, client.IgnoreNotFound(err)
}

func (a attacher) attach(ctx context.Context, key attachment) error {
	var volume corev1.PersistentVolume
	if err := a.api.Get(ctx, client.ObjectKey{Name: key.disk}, &volume); err != nil || a.devices[key] != nil {
		return err
	}
	args := []string{"--find", "--show", filepath.Join(imageDir, key.disk)}
	if slices.Contains(volume.Spec.AccessModes, corev1.ReadWriteMany) {
		args = append(args, "--nooverlap")
	}
	path, err := run(ctx, "losetup", args...)
	if err != nil {
		return err
	}
	device, err := os.Open(path)
	// The kernel puts this off while the device is open.
	_, detachErr := run(ctx, "losetup", "--detach", path)
	if err := errors.Join(err, detachErr); err != nil {
		return err
	}
	a.devices[key] = device
	return report(key.disk, "attach", key.node)
}

func (a attacher) detach(key attachment) error {
	device := a.devices[key]
	if device == nil {
		return nil
	}
	delete(a.devices, key)
	return errors.Join(device.Close(), report(key.disk, "detach", key.node))
}
