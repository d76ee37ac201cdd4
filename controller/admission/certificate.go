// Package admission is the controller's webhooks, and the certificate that they are served with.
package admission

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"sync/atomic"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

const (
	serviceName       = "drover-controller"
	secretName        = "drover-webhook"
	configurationName = "drover"

	lifetime    = 10 * 365 * 24 * time.Hour
	renewBefore = 365 * 24 * time.Hour
	// checkInterval is how soon a replaced Secret, or a configuration that was applied anew, is noticed.
	checkInterval = 15 * time.Second
)

// Certificate keeps a self-signed certificate in a Secret that all replicas share,
// and has the API server trust it.
type Certificate struct {
	API       client.Client
	Namespace string

	current atomic.Pointer[tls.Certificate]
}

// Configure is an option for the webhook server.
func (c *Certificate) Configure(config *tls.Config) {
	config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.current.Load(), c.Ready(nil) }
}

// Ready is a readiness check.
func (c *Certificate) Ready(*http.Request) error {
	if c.current.Load() == nil {
		return errors.New("the webhook's certificate is not in place yet")
	}
	return nil
}

// NeedLeaderElection is false, as every replica serves.
func (*Certificate) NeedLeaderElection() bool { return false }

// Start implements manager.Runnable.
func (c *Certificate) Start(ctx context.Context) error {
	for {
		interval := checkInterval
		if err := c.ensure(ctx); err != nil {
			log.FromContext(ctx).Error(err, "Failed to keep the webhook's certificate in place")
			interval = time.Second
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(interval):
		}
	}
}

func (c *Certificate) ensure(ctx context.Context) error {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: c.Namespace, Name: secretName}}
	var pair tls.Certificate
	load := func() (err error) {
		pair, err = tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
		return err
	}
	_, err := controllerutil.CreateOrUpdate(ctx, c.API, secret, func() error {
		if load() == nil && time.Until(pair.Leaf.NotAfter) > renewBefore {
			return nil
		}
		chain, key, err := cert.GenerateSelfSignedCertKeyWithOptions(cert.SelfSignedCertKeyOptions{Host: serviceName + "." + c.Namespace + ".svc", MaxAge: lifetime})
		secret.Data = map[string][]byte{corev1.TLSCertKey: chain, corev1.TLSPrivateKeyKey: key}
		return errors.Join(err, load())
	})
	if err == nil {
		err = c.trust(ctx, secret.Data[corev1.TLSCertKey])
	}
	if err == nil {
		c.current.Store(&pair)
	}
	return err
}

func (c *Certificate) trust(ctx context.Context, chain []byte) error {
	validating, mutating := &registrationv1.ValidatingWebhookConfiguration{}, &registrationv1.MutatingWebhookConfiguration{}
	return errors.Join(
		c.edit(ctx, validating, func() {
			for i := range validating.Webhooks {
				validating.Webhooks[i].ClientConfig.CABundle = chain
			}
		}),
		c.edit(ctx, mutating, func() {
			for i := range mutating.Webhooks {
				mutating.Webhooks[i].ClientConfig.CABundle = chain
			}
		}),
	)
}

// edit does without a configuration: an operator may remove it to turn its webhook off.
func (c *Certificate) edit(ctx context.Context, configuration client.Object, change func()) error {
	if err := c.API.Get(ctx, client.ObjectKey{Name: configurationName}, configuration); err != nil {
		return client.IgnoreNotFound(err)
	}
	_, err := controllerutil.CreateOrPatch(ctx, c.API, configuration, func() error {
		change()
		return nil
	})
	return err
}
